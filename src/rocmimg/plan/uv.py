"""Runs uv on this machine, for the base's Python and glibc."""

from __future__ import annotations

import datetime
import json
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from rocmimg.errors import InputError, RefusedError, ServiceError
from rocmimg.image.inventory import Inventory
from rocmimg.project.manifest import Metadata
from rocmimg.system import process, storage
from rocmimg.system.index_settings import HostSettings
from rocmimg.system.textfiles import parse_toml

# The manylinux levels that uv has a name for.
_GLIBC_MINORS = (17, 28, *range(31, 41))
_NETWORK_TROUBLE = re.compile(
    r"Failed to (fetch|download `)|error sending request|Request failed|40[13] (Unauth|Forbid)"
)


class NoSolutionError(RefusedError):
    pass


class NeedsMetadataError(RefusedError):
    """An sdist does not state its requirements, and nothing is ever built on this machine."""

    def __init__(self, name: str, version: str) -> None:
        super().__init__(
            f"{name} {version} has no wheel, and must be built to tell its requirements"
        )
        self.name, self.version = name, version


@dataclass(frozen=True)
class Problem:
    roots: Sequence[str]
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    excludes: Sequence[str] = ()
    preferences: Mapping[str, str] = field(default_factory=dict)
    #: Packages that exist only as metadata: the base's, and those that the recipe supplies.
    stubs: Sequence[Metadata] = ()
    #: Names whose requirements are not followed.
    leaves: Sequence[str] = ()
    #: Requirements of sdists, as the base's Python read them.
    known: Sequence[Metadata] = ()
    exclude_newer: datetime.date | None = None
    #: An index that goes before the host's, and is exempt from the date.
    index: str | None = None
    wheels_only: bool = False


@dataclass(frozen=True)
class Pin:
    version: str
    #: The packages that require it; empty for a root alone.
    via: tuple[str, ...] = ()
    index: str | None = None


@dataclass(frozen=True)
class File:
    url: str
    sha256: str | None


@dataclass(frozen=True)
class Release:
    version: str
    #: Only those that suit the base.
    wheels: list[File]
    sdist: File | None


@dataclass(frozen=True)
class Uv:
    settings: HostSettings
    inventory: Inventory

    @cached_property
    def target(self) -> list[str]:
        glibc = re.fullmatch(r"2\.(\d+)", self.inventory.glibc)
        if not glibc:
            raise RefusedError(
                "the base does not use glibc, which ROCm needs", "Choose another base."
            )
        minor = max(
            level for level in _GLIBC_MINORS if level <= max(int(glibc[1]), _GLIBC_MINORS[0])
        )
        markers = self.inventory.markers
        platform = f"{markers['platform_machine']}-manylinux_2_{minor}"
        return [
            f"--python-version={markers['python_full_version'].rstrip('+')}",
            f"--python-platform={platform}",
        ]

    def _run(self, *arguments: str | Path, cwd: Path) -> process.Completed:
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("UV_", "PYTHON"))
        }
        env |= self.settings.installer_env() | {"UV_NO_WRAP": "1", "NO_COLOR": "1"}
        env |= {"SSL_CERT_FILE": self.settings.ca_bundle} if self.settings.ca_bundle else {}
        # An empty environment and no isolation: building an sdist fails at once, before it can fetch a CUDA torch.
        options = [
            f"--cache-dir={storage.cache_dir('uv')}",
            f"--python={_empty_python()}",
            "--no-build-isolation",
        ]
        return process.run([find_uv_bin(), *arguments, *options, *self.target], env=env, cwd=cwd)

    def _compile(self, problem: Problem, output: str, *options: str) -> str:
        with storage.scratch() as folder:
            lists = {
                "constraints": problem.constraints,
                "overrides": problem.overrides,
                "excludes": problem.excludes,
            }
            for name, lines in {"roots": problem.roots, **lists}.items():
                (folder / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
            if problem.preferences:  # uv prefers what its output file already says
                (folder / output).write_text(
                    "".join(f"{name}=={pin}\n" for name, pin in problem.preferences.items())
                )
            (folder / "uv.toml").write_text(_configuration(problem), "utf-8")
            arguments = [
                "roots",
                "--config-file=uv.toml",
                f"--output-file={output}",
                "--no-header",
                *options,
            ]
            arguments += [f"--{name}={name}" for name, lines in lists.items() if lines]
            arguments += [f"--find-links={_stub_folder(problem.stubs)}"] if problem.stubs else []
            arguments += ["--only-binary=:all:"] if problem.wheels_only else []
            done = self._run("pip", "compile", *arguments, cwd=folder)
            if done.status:
                raise _failure(done.stderr)
            return done.stdout

    def solve(self, problem: Problem) -> dict[str, Pin]:
        text = self._compile(
            problem, "pins.txt", "--annotation-style=line", "--emit-index-annotation"
        )
        pins = {}
        for name, version, notes in re.findall(r"(?m)^([\w.-]+)==(\S+)(.*(?:\n +#.*)*)", text):
            via, index = re.search(r"# via (.*)", notes), re.search(r"# from (\S+)", notes)
            parents = tuple(
                parent.strip()
                for parent in (via[1].split(",") if via else ())
                if parent.strip()[0] != "-"
            )
            pins[name] = Pin(version, parents, index[1] if index else None)
        return pins

    def releases(
        self,
        requirements: Iterable[str],
        index: str | None = None,
        cutoff: datetime.date | None = None,
    ) -> dict[str, Release]:
        """The files of the release that best matches each requirement."""
        roots = list(requirements)
        if not roots:
            return {}
        leaves = [re.split(r"[^\w.-]", line)[0] for line in roots]
        problem = Problem(roots, leaves=leaves, index=index, exclude_newer=cutoff)
        listing = parse_toml(
            self._compile(problem, "pylock.toml", "--no-deps"), Path("pylock.toml")
        )

        def file(entry: Mapping[str, Any]) -> File:
            if "url" not in entry:
                raise InputError(
                    "an index that is a folder cannot be reached from a build",
                    "Serve it over HTTP.",
                )
            return File(entry["url"], entry.get("hashes", {}).get("sha256"))

        return {
            entry["name"]: Release(
                entry["version"],
                list(map(file, entry.get("wheels", []))),
                file(entry["sdist"]) if "sdist" in entry else None,
            )
            for entry in listing.get("packages", [])
        }

    def install_into(self, target: Path, lines: Sequence[str]) -> None:
        """Unpack wheels for the base's platform into a folder."""
        target.mkdir(parents=True, exist_ok=True)
        if not lines:
            return
        with storage.scratch() as folder:
            (folder / "wanted").write_text("\n".join(lines), "utf-8")
            options = [
                "--no-config",
                "--no-deps",
                "--only-binary=:all:",
                "--link-mode=copy",
                f"--target={target}",
            ]
            done = self._run("pip", "install", "--requirements=wanted", *options, cwd=folder)
        if done.status:
            raise _failure(done.stderr)


def _empty_python() -> Path:
    def fill(folder: Path) -> None:
        # What `venv` makes, less the scripts that it would take longer to write.
        base = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
        (folder / "bin").mkdir()
        (folder / "bin/python").symlink_to(base)
        (folder / "pyvenv.cfg").write_text(
            f"home = {base.parent}\ninclude-system-site-packages = false\n", "utf-8"
        )

    return (
        storage.cached_folder("empty-python", storage.digest(sys.executable, sys.version), fill)
        / "bin/python"
    )


def _configuration(problem: Problem) -> str:
    """Our own settings file stands in for every other, as --no-config would."""
    # JSON's strings and lists of strings are valid TOML.
    lines = []
    if problem.exclude_newer:
        lines.append(
            f'exclude-newer = "{problem.exclude_newer + datetime.timedelta(days=1)}T00:00:00Z"'
        )
    if problem.index:
        lines += ["[[index]]", f"url = {json.dumps(problem.index)}", "exclude-newer = false"]
    for name in problem.leaves:
        lines += ["[[dependency-metadata]]", f"name = {json.dumps(name)}"]
    for known in problem.known:
        fields = {
            "name": known.name,
            "version": known.version,
            "requires-dist": known.requires,
            "provides-extra": known.extras,
        }
        fields |= {"requires-python": known.requires_python} if known.requires_python else {}
        lines += [
            "[[dependency-metadata]]",
            *(f"{key} = {json.dumps(value)}" for key, value in fields.items()),
        ]
    return "\n".join(lines)


def _stub_folder(stubs: Sequence[Metadata]) -> Path:
    def fill(folder: Path) -> None:
        for stub in stubs:
            stem = f"{stub.name.replace('-', '_')}-{stub.version}"
            lines = ["Metadata-Version: 2.1", f"Name: {stub.name}", f"Version: {stub.version}"]
            lines += [f"Provides-Extra: {extra}" for extra in stub.extras]
            lines += [f"Requires-Dist: {line}" for line in stub.requires]
            with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
                wheel.writestr(
                    f"{stem}.dist-info/WHEEL",
                    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                )

    return storage.cached_folder("stubs", storage.digest(stubs), fill)


def _failure(output: str) -> Exception:
    text = "\n".join(
        line for line in output.strip().splitlines() if not line.startswith("warning:")
    )
    if _NETWORK_TROUBLE.search(text):
        hint = "Check the network, the index settings (UV_DEFAULT_INDEX, PIP_INDEX_URL), proxies and SSL_CERT_FILE."
        return ServiceError(f"the package index cannot be reached:\n{text}", hint)
    if unbuilt := re.search(r"Failed to (?:download and )?build `([\w.-]+)==(\S+?)`", text):
        return NeedsMetadataError(unbuilt[1], unbuilt[2])
    if "No solution found" not in text:
        return ServiceError(
            f"uv failed:\n{text}", "If the disk is not full, try `rocmimg cache clear`."
        )
    if re.search(r"missing an upload date|has no publish time", output):
        hint = "Build from a lock with --locked, or pass --no-exclude-newer."
        return RefusedError(
            "the index gives no upload times, so `exclude-newer` rules out every release", hint
        )
    return NoSolutionError(text)
