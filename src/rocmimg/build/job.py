"""One target on one arch: planned, locked, rendered or built."""

from __future__ import annotations

import contextlib
import datetime
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rocmimg import __version__
from rocmimg.build import identity
from rocmimg.build.options import Options
from rocmimg.build.runner import Runner
from rocmimg.engine import PLATFORM_FLAG, Engine, find_engine
from rocmimg.errors import InputError, RefusedError
from rocmimg.image import labels
from rocmimg.image.base import Base
from rocmimg.image.names import local_name, published_names
from rocmimg.image.reference import Reference
from rocmimg.image.report import Report
from rocmimg.inspection.base import obtain, pinned_for_build
from rocmimg.inspection.environments import ImageEnvironment
from rocmimg.inspection.inventory import take_inventory
from rocmimg.inspection.reports import note_own_build, read_image_report
from rocmimg.plan.lock import Lock, read_lock
from rocmimg.plan.model import Plan
from rocmimg.plan.planner import make_plan
from rocmimg.plan.resolver import Resolver
from rocmimg.plan.torch_index import plan_torch
from rocmimg.plan.uv import Uv
from rocmimg.policy import load_policy
from rocmimg.progress import Progress, Unrepeated
from rocmimg.recipe.load import Target, source_from_flag
from rocmimg.render.context import Files, synchronise
from rocmimg.render.dockerfile import FOLDERS, render, render_torch_base, require_safe_output
from rocmimg.secrets import without_credentials
from rocmimg.sources.fetch import Fetcher
from rocmimg.sources.tree import Tree
from rocmimg.system import storage
from rocmimg.system.index_settings import HostSettings


@dataclass(frozen=True)
class Built:
    name: str
    arch: str
    id: str
    tags: Sequence[str]
    report: Report


class Job:
    def __init__(
        self, target: Target, arch: str, options: Options | None = None, progress: Progress | None = None
    ) -> None:
        self.target, self.options, self.progress = target, options or Options(), progress or Progress()
        self.arch = load_policy().arch(arch)
        changes: dict[str, Any] = {"extras": list(self.options.extras), "skip-checks": list(self.options.skip_checks)}
        changes |= {"base": self.options.base} if self.options.base else {}
        changes |= {"source": source_from_flag(self.options.source)} if self.options.source else {}
        changes |= {"reset": ["exclude-newer"]} if self.options.no_exclude_newer else {}
        self.recipe = target.for_arch(self.arch, changes)
        self.base_name = str(self.recipe.base)
        for name in (self.base_name, *self.options.tags):
            Reference.parse(name)
        self.settings = HostSettings.discover()
        self.lock_path = self.options.lock or target.home / f"{self.recipe.name}-{self.arch}.lock"
        # Until the day is over, more can be uploaded within it.
        today = datetime.datetime.now(datetime.timezone.utc).date()
        self._is_dated = (self.recipe.exclude_newer or today) < today
        distinguishing = (target.label, self.recipe.name, self.arch, self.base_name, self.settings.indexes)
        self._key = storage.digest(*distinguishing, self._is_dated)[:16]

    @cached_property
    def engine(self) -> Engine:
        return find_engine(self.options.engine)

    @cached_property
    def committed_lock(self) -> Lock | None:
        if self.options.locked and self.options.upgrade:
            raise InputError("--locked and --upgrade contradict each other", "Leave one out.")
        if self.options.locked and not self.lock_path.exists():
            raise RefusedError(f"--locked was given, but there is no {self.lock_path}", "Run `rocmimg lock` first.")
        return read_lock(self.lock_path) if self.lock_path.exists() and not self.options.upgrade else None

    @property
    def _last_lock_path(self) -> Path:
        return storage.cache_dir("locks") / f"{self._key}.lock"

    @cached_property
    def _previous_lock(self) -> Lock | None:
        """Without a committed lock the last run's stands in, so that versions move only when asked to."""
        if self.committed_lock or self.options.upgrade or not self._last_lock_path.exists():
            return self.committed_lock
        try:
            last = read_lock(self._last_lock_path)
        except InputError:
            self.progress.warn("The cached resolution is damaged, so everything is resolved again.")
            return None
        # A branch or an address may have moved on; a release cannot.
        return last.model_copy(update={"sources": {name: pin for name, pin in last.sources.items() if "==" in name}})

    @cached_property
    def fetcher(self) -> Fetcher:
        pins = self._previous_lock.sources if self._previous_lock else {}
        return Fetcher(self.settings, Unrepeated(self.progress), pins)

    @property
    def locked_base_digest(self) -> str | None:
        lock = self.committed_lock
        return lock.base.digest if lock and lock.base.image == self.base_name else None

    @cached_property
    def base(self) -> Base:
        return obtain(self.engine, self.base_name, self.progress, self.options.base_digest or self.locked_base_digest)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(
            self.engine, self.settings, self.options, self.progress, f"{self.recipe.name}-{self.arch}-{self._key}"
        )

    @property
    def log(self) -> Path:
        return self._runner.log

    @cached_property
    def plan(self) -> Plan:
        environment = ImageEnvironment(self.engine, self.base.image, self.base_name)
        uv = Uv(self.settings, take_inventory(environment, self.progress))
        resolver = Resolver(uv, self.recipe.exclude_newer, self._previous_lock, frozen=self.options.locked)
        # With a date and no lock, the answer must not depend on what this machine built before.
        resolver.keep_versions = bool(self.committed_lock or not self._is_dated)
        torch = None
        if self.recipe.torch and "torch" not in uv.inventory.distributions:
            torch = plan_torch(self.recipe, resolver)
            with (
                pinned_for_build(self.base, self.engine),
                self._runner.context(render_torch_base(self.base, torch, uv), "torch") as build,
            ):
                derived = self.engine.require(build({}))
            environment = ImageEnvironment(self.engine, derived, f"{self.base_name} with torch")
            resolver.uv = Uv(self.settings, take_inventory(environment, self.progress))
        locked_base = self.base.locked(self.committed_lock.base if self.committed_lock else None)
        plan = make_plan(self.recipe, self.arch, locked_base, environment, resolver, self.fetcher, torch)
        if plan.lock != self._previous_lock:
            storage.write_text(self._last_lock_path, plan.lock.dumps())
        return plan

    @property
    def lock_is_current(self) -> bool:
        return self.committed_lock == self.plan.lock

    def notes(self) -> list[str]:
        """What the user should know about where the plan's versions came from."""
        if self.committed_lock and not self.lock_is_current:
            return [f"{self.lock_path.name} is out of date, and was followed as far as it fits. Run `rocmimg lock`."]
        if not self.committed_lock and not self.plan.is_fresh and not self._is_dated:
            return ["The versions are those of the last run; --upgrade looks for newer ones."]
        return []

    def warn_of_findings(self) -> None:
        for finding in self.plan.findings:
            if finding.warning:
                self.progress.warn(f"{finding.subject}: {finding.reason}")

    def write_lock(self) -> tuple[Path, Path]:
        constraints = self.lock_path.with_suffix(".constraints.txt")
        storage.write_text(constraints, self.plan.constraints)
        storage.write_text(self.lock_path, self.plan.lock.dumps())
        self._warn_if_local_base("lock")
        return self.lock_path, constraints

    def _warn_if_local_base(self, what: str) -> None:
        if self.base.is_only_here:
            self.progress.warn(
                f"{self.base_name} was not pulled from a registry, so this {what} works only where that image is."
            )

    @property
    def is_repeatable(self) -> bool:
        """Whether the image's inputs are known without resolving."""
        return bool(self.committed_lock or self._is_dated) and not self.options.upgrade

    def inputs_digest(self, base: str, lock: Lock | None) -> str:
        return identity.inputs_digest(self.recipe, self.arch, base, self.fetcher, lock.dumps() if lock else None)

    @cached_property
    def _inputs(self) -> str:
        return self.inputs_digest(self.base.digest or self.base.image.id, self._lock_to_hash())

    def _lock_to_hash(self) -> Lock | None:
        """The resolved lock counts whenever something that could not be known beforehand went into it."""
        if self.lock_is_current:
            return self.committed_lock
        if self.committed_lock or not self.is_repeatable:
            return self.plan.lock
        direct = [package.payload for package, _ in self.plan.wants.direct.values()]
        commits = [tree.revision for tree in direct if isinstance(tree, Tree)]
        floats = any(pin in commits and not name.endswith(pin) for name, pin in self.plan.lock.sources.items())
        return self.plan.lock if floats else None

    def _labels(self) -> dict[str, str]:
        plan, recipe = self.plan, self.recipe
        assert recipe.source
        address = recipe.source.git or recipe.source.url
        launch = recipe.model_dump(mode="json", include={"run", "smoke"}, exclude_defaults=True, by_alias=True)
        return {
            labels.FORMAT: str(labels.FORMAT_VERSION),
            labels.NAME: recipe.name,
            labels.ARCH: self.arch,
            labels.INPUTS: self._inputs,
            labels.VERSIONS: json.dumps({name: plan.versions[name] for name in plan.protected}),
            labels.LAUNCH: json.dumps(launch),
            labels.SKIPPED: ",".join(recipe.skip_checks),
            # Only the finished checks can tell; `build` sets it, and plain `docker build` cannot.
            labels.NOT_CHECKED: "unknown",
            "io.rocmimg.version": __version__,
            "org.opencontainers.image.title": recipe.name,
            # Empty rather than absent, or the base's own would show through.
            "org.opencontainers.image.source": without_credentials(address) if address and ":" in address else "",
            "org.opencontainers.image.revision": identity.revision_of(plan.source) or "",
            "org.opencontainers.image.base.name": str(Reference.parse(self.base_name)),
            "org.opencontainers.image.base.digest": self.base.digest or "",
        }

    def _render(self) -> Files:
        return render(self.plan, self.base, Uv(self.settings, self.plan.inventory), self._labels())

    def render_to(self, folder: Path) -> None:
        assert self.recipe.source
        source = Path(self.recipe.source.path or "/nowhere")
        own_paths = [entry.path for entry in (self.recipe.source, *self.recipe.components) if entry.path]
        require_safe_output(folder, map(Path, own_paths))
        if folder.resolve().is_relative_to(source):  # or each rendering would contain the last
            pattern = f"/{folder.resolve().relative_to(source)}/"
            self.recipe = self.recipe.model_copy(update={"exclude": [*self.recipe.exclude, pattern]})
        rendered = self._render()
        with pinned_for_build(self.base, self.engine):
            synchronise(folder, rendered, FOLDERS)
        self._warn_if_local_base("Dockerfile")

    def command_for(self, folder: Path) -> list[str]:
        """The engine's command that builds a context which was rendered into `folder`."""
        command = [self.engine.name, "build", "-t", f"{self.recipe.name}:{self.arch}", PLATFORM_FLAG]
        if self.options.network:
            command.append(f"--network={self.options.network}")
        command += [f"--secret={secret}" for secret in self.lasting_secrets()]
        command += self.engine.prepare_context([folder / name for name in FOLDERS], self.progress)
        return [*command, str(folder.absolute())]

    def lasting_secrets(self) -> list[str]:
        """Values for --secret, for building a rendered context later. They stay out of the context itself."""
        return [
            f"id={name},src={path}" for name, path in self.settings.build_secrets(storage.cache_dir("secrets")).items()
        ]

    def tags(self) -> list[str]:
        registry, name = self.options.registry, self.recipe.name
        published = list(published_names(registry, name, self.arch, self._inputs)) if registry else []
        if self.options.no_moving_tag:
            del published[1:]
        return [*(self.options.tags or [local_name(name, self.arch)]), *map(str, published)]

    def build(self) -> Built:
        """The image is built without a tag, and gets one only when every check has had its say."""
        rendered = self._render()
        for note in self.notes():
            self.progress.warn(note)
        # A label cannot come from a step of the same build. So guess, and build again from the cache if that was wrong.
        likely = {*self.recipe.skip_checks, *["gpu-imports"] * bool(self.recipe.gpu_imports)}
        guess = ",".join(sorted(likely | ({"flash-attn"} - set(self.plan.versions))))
        memory = storage.cache_dir("locks") / f"{self._key}-{storage.digest(guess)[:8]}.not-checked"
        with contextlib.suppress(FileNotFoundError):
            guess = ",".join(re.findall(r"[\w-]+", memory.read_text("ascii", "ignore")))
        with pinned_for_build(self.base, self.engine), self._runner.context(rendered) as build:
            image = build({labels.NOT_CHECKED: guess})
            report = read_image_report(self.engine, image)
            if (actual := ",".join(report.not_checked)) != guess:
                storage.write_text(memory, actual)
                image = build({labels.NOT_CHECKED: actual})
            for tag in (tags := self.tags()):
                self.engine.tag(image, tag)
        note_own_build(image)
        return Built(self.recipe.name, self.arch, image, tags, report)
