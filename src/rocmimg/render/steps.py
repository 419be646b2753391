"""The Dockerfile's steps. Each is given only what it needs, so each is rebuilt only when that changes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from rocmimg.errors import InputError
from rocmimg.plan.backends import build_env
from rocmimg.plan.components import PlannedComponent, patch_file
from rocmimg.plan.lock import LockedPackage
from rocmimg.plan.model import WORKSPACE, Plan
from rocmimg.plan.packages import Package
from rocmimg.policy import load_policy
from rocmimg.probe.seal import IMAGE_STATE
from rocmimg.render.context import Files, digest_of
from rocmimg.sources.tree import Tree
from rocmimg.system import storage

SCRATCH = "/tmp/rocmimg-build"
#: Where the side stages leave their results; the main stages see them under MOUNTED.
WHEELS, TOOLS = "/wheels", "/tools"
MOUNTED = "/run/rocmimg"


@dataclass
class Step:
    stage: str
    title: str
    python: str
    #: A hash of the installer and of the side stages that it takes from.
    upstream: str
    env: Mapping[str, str] = field(default_factory=dict)
    #: Protected packages to watch, so that a step that harms one is named.
    watch: Iterable[str] = ()
    actions: list[dict[str, Any]] = field(default_factory=list)
    inputs: Files = field(default_factory=dict)
    #: Stage and path of what is mounted, and of what is copied in first.
    mounts: list[tuple[str, str]] = field(default_factory=list)
    copies: list[tuple[str, str]] = field(default_factory=list)

    def do(self, action: str, **arguments: Any) -> Step:
        """Add a call of that method of the probe's Step."""
        self.actions.append({"do": action, "with": arguments})
        return self

    def install(
        self,
        packages: Iterable[LockedPackage],
        file: str = "requirements.txt",
        target: str | None = None,
    ) -> Step:
        self.inputs[file] = "".join(f"{package.line}\n" for package in packages).encode()
        return self.do("install", requirements=file, target=target)

    @cached_property
    def files(self) -> Files:
        rules = {"unprotected_paths": load_policy().probe_rules["unprotected_paths"]}
        spec = {
            "title": self.title,
            "actions": self.actions,
            "env": self.env,
            "watch": sorted(self.watch),
            "rules": rules,
        }
        return self.inputs | {"step.json": (json.dumps(spec, indent=2) + "\n").encode()}

    @cached_property
    def digest(self) -> str:
        return storage.digest(self.upstream, digest_of(self.files))[:16]


class Steps:
    """Every step of one plan, grouped as the template lays them out."""

    def __init__(
        self, plan: Plan, installer: str, seal_files: Mapping[str, str], base_is_ours: bool
    ) -> None:
        self.plan, self.recipe, self.installer = plan, plan.recipe, installer
        self._base_protected = set(plan.protected).difference(
            component.name for component in plan.components
        )
        self.system = list(self._system(base_is_ours))
        self.component_builds: list[Step] = []
        for component in plan.components:
            self.component_builds.append(self._component_build(component))
        self.packages = [
            *self._dependencies(),
            *self._components(),
            *self._from_source(),
            *self._finishing(),
        ]
        self.seal = self._step("seal", "Sealing the image").do("write", files=dict(seal_files))
        self.project_tools, self.project = self._project()

    def __iter__(self) -> Iterator[Step]:
        yield from (*self.system, *self.component_builds, *self.packages, self.seal)
        yield from filter(None, (self.project_tools, self.project))

    def _step(
        self,
        stage: str,
        title: str,
        watch: Iterable[str] = (),
        compiles: bool = False,
        after: Step | None = None,
    ) -> Step:
        env = build_env(self.recipe, self.plan.arch) if compiles else {}
        watched = () if "protected-files" in self.recipe.skip_checks else watch
        upstream = self.installer + (after.digest if after else "")
        return Step(stage, title, self.plan.inventory.python, upstream, env, watched)

    def _system(self, base_is_ours: bool) -> Iterator[Step]:
        if self.recipe.apt:
            yield self._step("apt", "Installing Debian packages").do(
                "apt", packages=sorted(self.recipe.apt)
            )
        if self.plan.removed or base_is_ours:
            step = self._step("remove", "Removing packages from the base").do(
                "uninstall", names=self.plan.removed
            )
            yield step.do("delete", paths=[str(IMAGE_STATE)] * base_is_ours)
        yield from self._shell("before", self._base_protected, first_record=100)

    def _shell(self, when: str, protected: Iterable[str], first_record: int) -> Iterator[Step]:
        for number, shell in enumerate(self.recipe.shell, 1):
            if shell.when == when:
                step = self._step(
                    f"shell-{number}",
                    f"Running shell step {number}",
                    set(protected) - set(shell.replaces),
                )
                # A script gets the arch only by asking for it, so that the others' layers serve every arch.
                step.env = build_env(self.recipe, self.plan.arch if "{arch}" in shell.run else None)
                yield _recording(
                    step.do("shell", script=self.plan.expand(shell.run)),
                    shell.replaces,
                    first_record + number,
                )

    def _dependencies(self) -> Iterator[Step]:
        if wheels := [
            package for package in self.plan.lock.resolution.packages if package.kind == "wheel"
        ]:
            yield self._step("dependencies", f"Installing {len(wheels)} locked packages").install(
                wheels
            )

    def _build(
        self, step: Step, package: Package, output: str, checkout: str | None = None
    ) -> None:
        """Leave the package's wheel in `output`."""
        file = (
            package.payload.as_archive() if isinstance(package.payload, Tree) else package.payload
        )
        source = f"{package.name}/{file.name}"
        step.inputs[source] = file
        if package.system is None:
            step.do("copy", file=source, target=output)
            return
        tools = f"{SCRATCH}/tools/{package.name}"
        step.install(
            self.plan.lock.builds[package.name].packages,
            f"{package.name}/build-requirements.txt",
            tools,
        )
        if checkout:
            step.do("unpack", archive=source, target=checkout)
        step.do(
            "build",
            package=_described(package),
            source=checkout or source,
            tools=tools,
            output=output,
            editable=bool(checkout),
        )

    def _component_build(self, component: PlannedComponent) -> Step:
        name, earlier = component.name, self.plan.components[: len(self.component_builds)]
        watch = {*self._base_protected, *(entry.name for entry in earlier)}
        step = self._step(
            f"build-{name}",
            f"Building {name}",
            watch,
            after=next(reversed(self.component_builds), None),
        )
        step.env = build_env(self.recipe, self.plan.arch if component.entry.uses_arch else None)
        if earlier:
            step.do("install_wheels", folders=[f"{WHEELS}/{earlier[-1].name}"])
        self._build(
            step,
            component.package,
            f"{WHEELS}/{name}",
            f"{WORKSPACE}/{name}" if component.entry.editable else None,
        )
        return step

    def _components(self) -> Iterator[Step]:
        if not self.component_builds:
            return
        last, names = (
            self.component_builds[-1],
            [component.name for component in self.plan.components],
        )
        step = self._step("components", f"Installing {', '.join(names)}", after=last)
        step.mounts.append((last.stage, WHEELS))
        step.copies += [
            (last.stage, f"{WORKSPACE}/{entry.name}")
            for entry in self.plan.components
            if entry.entry.editable
        ]
        yield _recording(
            step.do("install_wheels", folders=[f"{MOUNTED}{WHEELS}/{name}" for name in names]),
            names,
            400,
        )

    def _from_source(self) -> Iterator[Step]:
        if not (packages := self.plan.from_source):
            return
        title = f"Building {', '.join(package.name for package in packages)}"
        step = self._step(
            "from-source",
            title,
            self.plan.protected,
            compiles=any(package.system for package in packages),
        )
        for package in packages:
            self._build(step, package, f"{SCRATCH}/wheels/{package.name}")
        step.do(
            "install_wheels", folders=[f"{SCRATCH}/wheels/{package.name}" for package in packages]
        )
        yield step.do("delete", paths=[SCRATCH])

    def _finishing(self) -> Iterator[Step]:
        for number, patch in enumerate(self.recipe.patches, 1):
            if patch.directory:
                file = patch_file(patch, self.plan.source)
                if not file.is_file():
                    raise InputError(
                        f"the patch {file} does not exist", "Correct its path in the recipe."
                    )
                step = self._step(
                    f"patch-{number}",
                    f"Applying {file.name}",
                    set(self.plan.protected) - set(patch.replaces),
                )
                step.inputs["change.patch"] = file.resolve()
                step.do("patch", file="change.patch", directory=self.plan.expand(patch.directory))
                yield _recording(step, patch.replaces, 500 + number)
        yield from self._shell("after", self.plan.protected, first_record=700)

    def _project(self) -> tuple[Step | None, Step | None]:
        root, local = self.plan.project_root, list(self.plan.needs.local.values())
        if not local:
            return None, None
        title = f"Installing {', '.join(package.name for package in local)}"
        if isinstance(self.plan.source, Path):
            return None, self._step("project", title, self.plan.protected).do(
                "install_wheels", folders=[root]
            )
        # In a stage of their own, so that an edit does not install them again.
        tools = self._step("project-tools", "Installing the project's build requirements")
        for package in local:
            tools.install(
                self.plan.lock.builds[package.name].packages,
                f"{package.name}.txt",
                f"{TOOLS}/{package.name}",
            )
        step = self._step("project", title, self.plan.protected, compiles=True, after=tools)
        step.mounts.append((tools.stage, TOOLS))
        for package in local:
            paths = {
                "source": root,
                "tools": f"{MOUNTED}{TOOLS}/{package.name}",
                "output": f"{SCRATCH}/{package.name}",
            }
            step.do(
                "build", package=_described(package) | {"version": None}, editable=True, **paths
            )
        step.do("install_wheels", folders=[f"{SCRATCH}/{package.name}" for package in local])
        return tools, step.do("delete", paths=[SCRATCH])


def _described(package: Package) -> dict[str, Any]:
    subdirectory = str(PurePosixPath(package.subdirectory))
    return {
        "name": package.name,
        "version": package.version,
        "system": package.system and asdict(package.system),
        "subdirectory": subdirectory,
        "env": package.env,
    }


def _recording(step: Step, names: list[str], order: int) -> Step:
    return step.do("record", names=names, file=f"{order}-{step.stage}.jsonl.gz") if names else step
