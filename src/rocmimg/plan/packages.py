"""Packages that do not come as wheels from the index: what they are, and what building them needs."""

from __future__ import annotations

import contextlib
import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from rocmimg import __version__
from rocmimg.errors import BuildError, InputError, RefusedError
from rocmimg.plan.lock import Resolution
from rocmimg.plan.resolver import Resolver, additions, refuse_unwanted, unwanted_names
from rocmimg.plan.stubs import bare_stubs
from rocmimg.plan.uv import NoSolutionError, Problem
from rocmimg.policy import load_policy
from rocmimg.probe.backend import wheel_metadata
from rocmimg.probe.fingerprints import sha256
from rocmimg.probe.requirements import applies
from rocmimg.project.manifest import Manifest, Metadata
from rocmimg.project.rules import Rules, changed, name_of
from rocmimg.recipe.model import Recipe, Source
from rocmimg.sources.fetch import Fetcher, unpacked
from rocmimg.sources.tree import Tree
from rocmimg.system import storage
from rocmimg.system.downloads import RemoteFile
from rocmimg.system.index_settings import HostSettings
from rocmimg.system.probe_runner import Environment

_ASK_GIT_FOR_A_VERSION = {"setuptools-scm", "hatch-vcs"}


@dataclass(frozen=True)
class Package:
    #: A tree, an archive or a wheel.
    payload: Tree | Path
    subdirectory: str = ""
    #: Empty until it is known.
    name: str = ""
    version: str | None = None
    #: What can be had without building.
    static: Metadata | None = None
    #: As far as it is stated without building.
    requires_python: str | None = None
    #: The build backend. None for a wheel.
    system: dict[str, Any] | None = None
    build_requires: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def tree(self) -> Tree:
        return self.payload if isinstance(self.payload, Tree) else unpacked(self.payload)

    @property
    def digest(self) -> str:
        return self.payload.digest if isinstance(self.payload, Tree) else sha256(str(self.payload))


def is_wheel(payload: Tree | Path) -> bool:
    return isinstance(payload, Path) and payload.suffix == ".whl"


def open_package(payload: Tree | Path, subdirectory: str = "") -> Package:
    package = Package(payload, subdirectory)
    if isinstance(payload, Path) and is_wheel(payload):
        try:
            metadata = Metadata.parse(wheel_metadata(payload))
        except (zipfile.BadZipFile, StopIteration) as error:
            raise InputError(
                f"{payload.name} is not a wheel", "Check that the file is complete."
            ) from error
        return replace(
            package,
            name=metadata.name,
            version=metadata.version,
            static=metadata,
            requires_python=metadata.requires_python,
        )
    if isinstance(payload, Tree):
        facts = _read_facts(payload, subdirectory)
    else:  # spares unpacking a large archive on every run
        depth = 2 + len(Path(subdirectory).parts)
        key = storage.digest(__version__, list(vars(package)), package.digest, subdirectory)
        facts = storage.cached_json(
            "manifests", key, lambda: _read_facts(unpacked(payload, depth), subdirectory)
        )
    facts["static"] = facts["static"] and Metadata(**facts["static"])
    return replace(package, **facts)


def _read_facts(tree: Tree, subdirectory: str) -> dict[str, Any]:
    manifest = Manifest(tree.root / subdirectory, tree.root)
    name, version, static, env = manifest.name, manifest.version, None, {}
    requires_python = manifest.get(str, "project", "requires-python")
    in_files = manifest.files_for(None) or any(map(manifest.files_for, manifest.extras))
    if name and version and manifest.is_static and not in_files:
        lines = [
            str(requirement) for requirement in manifest.requirements("project", "dependencies")
        ]
        for extra, place in manifest.extras.items():
            for requirement in manifest.requirements(*place):
                condition = f"({requirement.marker}) and " if requirement.marker else ""
                requirement.marker = None
                lines.append(f'{requirement} ; {condition}extra == "{extra}"')
        static = asdict(Metadata(name, version, lines, requires_python, list(manifest.extras)))
    if _ASK_GIT_FOR_A_VERSION.intersection(map(name_of, manifest.build_requires)):
        guess = version or tree.describe()
        env["SETUPTOOLS_SCM_PRETEND_VERSION"] = guess or "0+unknown"
    return {
        "name": name or "",
        "version": version,
        "static": static,
        "requires_python": requires_python,
        "system": manifest.build_system,
        "build_requires": list(map(str, manifest.build_requires)),
        "env": env,
    }


def require_python(name: str, specifier: str | None, markers: Mapping[str, str]) -> None:
    """Refuse a package that is not for the base's Python. It is installed as it is, so no installer would."""
    python = markers["python_full_version"].rstrip("+")
    try:
        suits = SpecifierSet(specifier or "").contains(python, prereleases=True)
    except InvalidSpecifier as error:
        raise InputError(
            f"{name} has a bad requires-python: {specifier!r}", "Write it like >=3.10."
        ) from error
    if not suits:
        hint = f"Choose another base, or a revision of {name} that supports this Python."
        raise RefusedError(f"{name} needs Python {specifier}, and the base has {python}", hint)


def remote_requirements(url: str, settings: HostSettings) -> list[str]:
    with io.BufferedReader(RemoteFile(url, settings), 256 << 10) as wheel:
        return Metadata.parse(wheel_metadata(wheel)).requires


def build_env(recipe: Recipe, arch: str | None) -> dict[str, str]:
    """The variables for compiling. Without an arch, nothing in them depends on one."""
    policy = load_policy()
    values = policy.build.env | (policy.build.arch_env if arch else {}) | recipe.build_env
    return {
        name: value.replace("{arch}", arch or "")
        for name, value in values.items()
        if arch or "{arch}" not in value
    }


@dataclass(frozen=True)
class Workshop:
    """Fetches packages, asks their build backends questions, and locks their build requirements."""

    resolver: Resolver
    fetcher: Fetcher
    #: Where backends run: the base, whose Python and torch they may import.
    environment: Environment
    rules: Rules
    arch: str
    builds: dict[str, Resolution] = field(default_factory=dict)

    def fetch(self, source: Source, *, prefer_wheel: bool) -> Tree | Path:
        return self.fetcher.fetch(
            source, lambda *query: self._locate(*query, prefer_wheel=prefer_wheel)
        )

    def _locate(
        self, requirement: str, index: str | None, digest: str | None, *, prefer_wheel: bool
    ) -> tuple[str, str | None]:
        # An exact pin is the user's own choice, whatever its date.
        cutoff = None if "==" in requirement else self.resolver.cutoff
        try:
            (release,) = self.resolver.uv.releases([requirement], index, cutoff).values()
        except NoSolutionError as error:
            raise RefusedError(
                f"the index has no {requirement} for this base:\n{error}", "Correct the pin."
            ) from error
        sdists = list(filter(None, [release.sdist]))
        files = release.wheels + sdists if prefer_wheel else sdists + release.wheels
        chosen = next((file for file in files if file.sha256 == digest), files[0])
        return chosen.url, chosen.sha256

    def release(self, name: str, version: str, digest: str | None = None) -> Package:
        """One release from the index: a wheel if there is one."""
        file = self.fetcher.file(
            digest, lambda: self._locate(f"{name}=={version}", None, digest, prefer_wheel=True)
        )
        return replace(open_package(file), name=name, version=version)

    def requirements_of(self, name: str, version: str) -> list[str]:
        """Of a release on the index. A wheel may be hundreds of megabytes, so only its metadata is fetched."""
        url, digest = self._locate(f"{name}=={version}", None, None, prefer_wheel=True)

        def read() -> list[str]:
            if urlsplit(url).path.endswith(".whl"):
                with contextlib.suppress(OSError, zipfile.BadZipFile):  # then it is fetched whole
                    return remote_requirements(url, self.fetcher.settings)
            return self.metadata(self.release(name, version, digest)).requires

        return list(
            storage.cached_json(
                "requirements", storage.digest(digest or url, self.environment.key), read
            )
        )

    def metadata(self, package: Package, key: str | None = None) -> Metadata:
        """`key` puts the build requirements that this needed into the lock."""
        if package.static:
            return package.static
        tools = self.build_requirements(package, key)
        env = {**build_env(self.rules.recipe, self.arch), **package.env}
        request = {"system": package.system, "subdirectory": package.subdirectory, "env": env}

        def ask() -> str:
            tree, label = package.tree, package.name or package.tree.origin
            self.fetcher.progress.step(f"Asking the build backend of {label} for its requirements")
            with storage.scratch() as folder:
                self.resolver.uv.install_into(folder, [locked.line for locked in tools.packages])
                files = {"tools": folder} | {
                    f"source/{name}": tree.root / name for name in tree.files
                }
                answer, output = self.environment.ask("metadata", request, files)
            if answer is None:
                hint = (
                    "It ran in the base, without a network. Add what it lacks to `build-requires` or `build-env`, or "
                    "state the answer: `requirements` for the project, `version` and `requires` for a component."
                )
                raise BuildError(f"the build backend of {label} failed:\n{output}", hint)
            return str(answer)

        asked = storage.digest(
            package.digest, request, tools.packages, self.environment.key or self.environment.label
        )
        return Metadata.parse(storage.cached_json("metadata", asked, ask))

    def build_requirements(self, package: Package, key: str | None = None) -> Resolution:
        """Less protected names: whatever torch a package asks to be built with, it gets the base's."""
        recipe, inventory = self.rules.recipe, self.resolver.uv.inventory
        lines = [*package.build_requires, *recipe.build_requires.get(package.name, [])]
        needed = [need for need in map(Requirement, lines) if applies(need, inventory.markers)]
        wanted = [
            verdict.written
            for verdict in map(self.rules.for_building.decide, needed)
            if verdict.written
        ]
        for requirement in wanted:
            requirement.marker = None
        stubs = bare_stubs(
            {name: version for name, (version, _) in (self.rules.provided or {}).items()}
        )
        problem = Problem(
            sorted({str(changed(need, str(need.specifier))) for need in wanted}),
            overrides=[f"{stub.name}=={stub.version}" for stub in stubs],
            excludes=sorted(self.rules.dropped),
            stubs=stubs,
            leaves=unwanted_names(recipe.allow_cuda),
            exclude_newer=self.resolver.cutoff,
            wheels_only=True,
        )
        what = f"the build requirements of {package.name or 'the project'}"

        def solve() -> Resolution:
            try:
                pins = self.resolver.uv.solve(problem) if problem.roots else {}
            except NoSolutionError as error:
                hint = "They must be wheels. Patch its pyproject.toml, or give a built wheel as a component."
                raise RefusedError(f"{what} cannot be met:\n{error}", hint) from error
            refuse_unwanted(
                additions(pins, problem), lambda name: f"{what} -> {name}", recipe.allow_cuda
            )
            return Resolution(inputs="", packages=self.resolver.locked(pins, problem))

        answer = self.resolver.remembered(what, problem, solve)
        if key:
            self.builds[key] = answer
        return answer
