"""Runs the engine on a rendered context, keeps its log, and says what went wrong."""

from __future__ import annotations

import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rocmimg.build.order import Order
from rocmimg.engine import BuildRequest, Engine
from rocmimg.errors import BuildError, RocmimgError, ServiceError
from rocmimg.image.report import CheckFailedError, CheckResult, Report
from rocmimg.probe.cpus import usable_cpus
from rocmimg.probe.main import ERROR_MARK, STEP_MARK
from rocmimg.probe.vocabulary import Status
from rocmimg.progress import Progress
from rocmimg.render.context import Files, synchronise
from rocmimg.render.dockerfile import FOLDERS
from rocmimg.system import storage

LINES_SHOWN = 25
LINES_KEPT = 5000
# BuildKit starts each line with its step's number and a time.
_PREFIX = re.compile(r"(#\d+) (?:\d+\.\d+ ?)?")
_CHECK = re.compile(rf"check ([\w-]+) \[({'|'.join(Status)})\] (.*)")
_NETWORK = re.compile(
    r"Failed to fetch|error sending request|Temporary failure resolving|Request failed after"
)
_NO_NETWORK = re.compile(r"network bridge not found|netavark|slirp4netns|pasta failed")


def _name_in_cache(order: Order) -> str:
    return f"{order.recipe.name}-{order.arch}-{order.key}"


def log_path(order: Order) -> Path:
    """Where the engine's output for this order is kept."""
    return storage.cache_dir("logs") / f"{_name_in_cache(order)}.log"


@dataclass(frozen=True)
class Runner:
    """Builds one order's contexts with an engine."""

    engine: Engine
    order: Order
    progress: Progress

    @contextlib.contextmanager
    def context(
        self, files: Files, purpose: str = "image"
    ) -> Iterator[Callable[[Mapping[str, str]], str]]:
        """Gives a function that builds with extra labels. The folder is kept, so the engine is sent only changes."""
        options, key = self.order.options, _name_in_cache(self.order)
        folder = storage.cache_dir("contexts") / f"{key}-{purpose}"
        record = folder.with_name(f"{folder.name}.result")
        with storage.locked(folder.with_name(key)), storage.scratch() as private:
            # Taken away first, so that a crash cannot leave it beside a context that it did not come from.
            last = record.read_text("ascii", "replace") if record.exists() else ""
            record.unlink(missing_ok=True)
            if synchronise(folder, files, FOLDERS) or options.builder or options.cache_to:
                last = ""
            else:
                storage.write_text(record, last)
            secrets = self.order.settings.build_secrets(
                private, usable_cpus()
            )  # a daemon cannot see our CPU quota
            flags = self.engine.prepare_context([folder / name for name in FOLDERS], self.progress)
            started = False

            def build(labels: Mapping[str, str]) -> str:
                nonlocal started
                # The same bytes gave this image last time, and every step would come from the engine's cache.
                known = self.engine.inspect(last) if re.fullmatch(r"[0-9a-f]{64}", last) else None
                if known and labels.items() <= known.labels.items():
                    return known.id
                if not started:
                    log_path(self.order).write_bytes(b"")
                    started = True
                request = BuildRequest(
                    folder,
                    options.network,
                    secrets,
                    labels,
                    options.builder,
                    options.cache_from,
                    options.cache_to,
                    flags,
                )
                storage.write_text(record, image := self._build(request))
                return image

            yield build

    def _build(self, request: BuildRequest) -> str:
        lines: deque[str] = deque(maxlen=LINES_KEPT)
        announced: set[str] = set()
        with log_path(self.order).open("a", encoding="utf-8", buffering=1) as log:

            def note(line: str) -> None:
                log.write(f"{line}\n")
                lines.append(line)
                if (title := line.partition(STEP_MARK)[2]) and title not in announced:
                    announced.add(title)  # BuildKit repeats a failed step's output
                    self.progress.step(title)
                self.progress.output(line)

            try:
                return self.engine.build(request, note)
            except BuildError:
                raise self._diagnosis(list(lines)) from None

    def _diagnosis(self, lines: list[str]) -> RocmimgError:
        where = f"The full log is {log_path(self.order)}."
        parsed = [
            (match[1], line[match.end() :]) if (match := _PREFIX.match(line)) else ("", line)
            for line in lines
        ]
        if any("no space left on device" in line.lower() for line in lines):
            return ServiceError(
                "the engine's disk is full",
                f"Free some space (`{self.engine.name} system prune`), and build again. {where}",
            )
        checks = {
            match[1]: CheckResult(match[1], Status(match[2]), match[3])
            for _, text in parsed
            if (match := _CHECK.match(text))
        }
        report = Report(list(checks.values()))
        if report.failed:
            return CheckFailedError(report, f"No image was tagged. {where}")

        marks = [index for index, (_, text) in enumerate(parsed) if text.startswith(ERROR_MARK)]
        if marks:
            step, text = parsed[marks[0]]
            cause, output = (
                text.removeprefix(ERROR_MARK),
                [text for number, text in parsed[: marks[0]] if number == step],
            )
        else:
            try:
                self.engine.connect()
            except ServiceError as error:
                return ServiceError(
                    f"the engine stopped during the build ({error})",
                    f"Start it and build again. {where}",
                )
            cause, output = f"{self.engine.name} build failed", [text for _, text in parsed]
        start = max(
            (
                index + 1
                for index, text in enumerate(output)
                if marks and text.startswith(STEP_MARK)
            ),
            default=0,
        )
        excerpt = "\n".join(f"  | {text}" for text in output[start:][-LINES_SHOWN:] if text.strip())
        if _NETWORK.search(excerpt) or _NO_NETWORK.search(excerpt):
            return ServiceError(
                f"{cause}\n{excerpt}",
                f"Check the network and SSL_CERT_FILE, or try --network host. {where}",
            )
        if not marks and re.search(
            r"no builder|failed to (resolve source|do request)|error reading from server", excerpt
        ):
            return ServiceError(
                f"{cause}\n{excerpt}", f"Check the builder and its access to the registry. {where}"
            )
        return BuildError(f"{cause}\n{excerpt}".rstrip(), where)
