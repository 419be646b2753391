"""Reads what a project says about itself, without running any of it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.dependency_groups import DependencyGroupResolver
from packaging.errors import ExceptionGroup
from packaging.utils import InvalidName, canonicalize_name

from rocmimg.errors import InputError, did_you_mean
from rocmimg.project import poetry
from rocmimg.project.metadata import Metadata
from rocmimg.project.need import Need
from rocmimg.project.requirements_file import need_in_list
from rocmimg.project.tables import Place, Pyproject, Table
from rocmimg.system.textfiles import read_text, read_toml, resolve_inside

_LEGACY_BACKEND = "setuptools.build_meta:__legacy__"
#: Backends ask for these only when they are called, and by then nothing may be resolved.
_ASKED_FOR_LATE = {"hatchling.build": "editables", _LEGACY_BACKEND: "setuptools"}
_SETUPTOOLS_DYNAMIC = ("tool", "setuptools", "dynamic")
_POETRY = ("tool", "poetry")
_PDM_GROUPS = ("tool", "pdm", "dev-dependencies")
#: Each tool's key that, set to false, says that the project is not a package.
_NOT_A_PACKAGE = (("uv", "package"), ("poetry", "package-mode"), ("pdm", "distribution"))


@dataclass(frozen=True)
class BuildSystem:
    """The backend that builds a project."""

    backend: str
    #: Folders of the project from which the backend is imported.
    backend_path: list[str]


class Manifest:
    """A project's folder and its pyproject.toml, which may be absent.

    `root` is the top of the whole source tree. Nothing outside it is read.
    """

    def __init__(self, folder: Path, root: Path) -> None:
        self.folder = resolve_inside(folder, root)
        self.root = root
        self.path = folder / "pyproject.toml"
        if not self.folder.is_dir():
            hint = "Correct `subdirectory`, or the path that names it."
            raise InputError(f"there is no folder {folder}", hint)
        contents = read_toml(resolve_inside(self.path, root)) if self.path.exists() else {}
        self.pyproject = Pyproject(contents, self.path)
        self._lists = self.pyproject.requirement_lists()
        self._dynamic = self.pyproject.entries("project", "dynamic")

    def needs(self, *place: str) -> list[Need]:
        """Return the requirements in the list at this place."""
        where = self.pyproject.where(place)
        entries = self._lists.get(place, [])
        return [need_in_list(entry, where) for entry in entries if isinstance(entry, str)]

    @property
    def name(self) -> str | None:
        """The normalised name, if it can be had without the build backend."""
        name = self.pyproject.text("project", "name") or self.pyproject.text(*_POETRY, "name")
        must_have_one = self.pyproject.table("project").keys() & {
            "dependencies",
            "version",
            "dynamic",
        }
        if not name and not must_have_one:
            return self.released.name if self.released else None
        try:
            return canonicalize_name(name, validate=True)
        except InvalidName as error:
            raise InputError(
                f"{self.path}: project.name {name!r} is not a package's name",
                "Give [project] a name of letters, digits, dots and dashes.",
            ) from error

    @property
    def version(self) -> str | None:
        """The version, if it can be had without the build backend."""
        if version := self.pyproject.text("project", "version"):
            return version
        return self.released.version if self.released else None

    @property
    def requires_python(self) -> str:
        """The range of Python versions that it states. Empty if there is none."""
        stated = self.pyproject.text("project", "requires-python")
        return stated or poetry.requires_python(self.pyproject)

    @cached_property
    def poetry_dependencies(self) -> list[poetry.PoetryDependency]:
        """The entries of Poetry's tables, those of every group included."""
        places = [poetry.MAIN, *poetry.group_places(self.pyproject).values()]
        return [entry for place in places for entry in poetry.dependencies(self.pyproject, place)]

    @property
    def _lists_them_for_poetry(self) -> bool:
        """Beside `project.dependencies`, Poetry's own table only adds origins."""
        project = self.pyproject.table("project")
        return bool(self.pyproject.table(*poetry.MAIN)) and "dependencies" not in project

    @property
    def released(self) -> Metadata | None:
        """An sdist's own record of its name and version."""
        file = self.folder / "PKG-INFO"
        if not file.is_file():
            return None
        return Metadata.parse(resolve_inside(file, self.root).read_text("utf-8", "replace"))

    @property
    def installable(self) -> bool:
        """Whether the folder is a package, rather than scripts with a list of requirements."""
        for tool, key in _NOT_A_PACKAGE:
            if self.pyproject.table("tool", tool).get(key) is False:
                return False
        if "project" in self.pyproject.contents or (self.folder / "setup.py").is_file():
            return True
        setup_cfg = self.folder / "setup.cfg"
        if setup_cfg.is_file() and "[metadata]" in read_text(resolve_inside(setup_cfg, self.root)):
            return True
        return not self.build_system.backend.startswith("setuptools")

    @property
    def is_static(self) -> bool:
        """Whether the dependencies can be had without the build backend."""
        if self._lists_them_for_poetry:
            return True
        in_files = self.pyproject.table(*_SETUPTOOLS_DYNAMIC)
        for key in ("dependencies", "optional-dependencies"):
            if key in self._dynamic and key not in in_files:
                return False
        return "project" in self.pyproject.contents

    @property
    def extras(self) -> dict[str, Place]:
        """Where each extra is declared, by its normalised name."""
        places: dict[str, Place] = {}
        for owner in (("project",), _SETUPTOOLS_DYNAMIC):
            parent = (*owner, "optional-dependencies")
            for key in self.pyproject.table(*parent):
                places[canonicalize_name(key)] = (*parent, key)
        for key in self.pyproject.table(*_POETRY, "extras"):
            places.setdefault(canonicalize_name(key), (*_POETRY, "extras", key))
        return places

    def needs_for(self, extra: str | None) -> list[Need]:
        """Return the requirements that are listed for an extra or, with None, for the project."""
        if extra and self.extras[extra][:2] == _POETRY:
            listed = self.pyproject.entries(*self.extras[extra])
            names = {canonicalize_name(str(name)) for name in listed}
            entries = poetry.dependencies(self.pyproject, poetry.MAIN)
            return [entry.need for entry in entries if entry.need.name in names]
        if extra:
            return self.needs(*self.extras[extra])
        if self._lists_them_for_poetry:
            entries = poetry.dependencies(self.pyproject, poetry.MAIN)
            return [entry.need for entry in entries if not entry.optional]
        return self.needs("project", "dependencies")

    def every_need(self) -> list[Need]:
        """Return the requirements of the project and of all its extras and groups."""
        needs = [entry.need for entry in self.poetry_dependencies]
        for place in self._lists:
            is_dependency = place[0] in ("project", "dependency-groups")
            if is_dependency or place[-1] == "dev-dependencies":
                needs += self.needs(*place)
        return needs

    def files_for(self, extra: str | None) -> list[Path]:
        """Return the requirements files that setuptools reads for an extra, or for the project."""
        place = self.extras[extra] if extra else (*_SETUPTOOLS_DYNAMIC, "dependencies")
        if place[:3] != _SETUPTOOLS_DYNAMIC:
            return []
        names = self.pyproject.table(*place).get("file", [])
        if isinstance(names, str):
            names = [names]
        return [self.folder / name for name in names]

    def group(self, name: str) -> list[Need]:
        """Return the requirements of a group: a standard one, or one of uv, Poetry or PDM."""
        standard = [canonicalize_name(key) for key in self.pyproject.table("dependency-groups")]
        others = self._groups_of_tools()
        known = list(dict.fromkeys([*standard, *others]))
        if name not in known:
            message = f"{self.path} has no dependency group {name!r}.{did_you_mean(name, known)}"
            raise InputError(message, f"It has: {', '.join(known) or 'none'}.")
        needs = self._standard_group(name) if name in standard else []
        return needs + others.get(name, [])

    def _standard_group(self, name: str) -> list[Need]:
        groups = {}
        for key, entries in self.pyproject.table("dependency-groups").items():
            where = self.pyproject.where(("dependency-groups", key))
            groups[key] = [
                str(Need.parse(entry, where)) if isinstance(entry, str) else entry
                for entry in entries
            ]
        try:
            return [Need.of(entry) for entry in DependencyGroupResolver(groups).resolve(name)]
        except ExceptionGroup as errors:
            problem = str(errors.exceptions[0]).splitlines()[0]
            hint = "Correct [dependency-groups]."
            raise InputError(f"{self.path}: {problem}", hint) from errors

    def _groups_of_tools(self) -> dict[str, list[Need]]:
        groups: dict[str, list[Need]] = {}
        if needs := self.needs("tool", "uv", "dev-dependencies"):
            groups["dev"] = needs
        for name, place in poetry.group_places(self.pyproject).items():
            entries = poetry.dependencies(self.pyproject, place)
            groups.setdefault(name, []).extend(entry.need for entry in entries)
        for key in self.pyproject.table(*_PDM_GROUPS):
            groups.setdefault(canonicalize_name(key), []).extend(self.needs(*_PDM_GROUPS, key))
        return groups

    @property
    def build_requires(self) -> list[Need]:
        """What must be installed to build it as a wheel or an editable."""
        if "requires" not in self.pyproject.table("build-system"):
            return [Need.parse("setuptools>=64"), Need("wheel")]
        needs = self.needs("build-system", "requires")
        if late := _ASKED_FOR_LATE.get(self.build_system.backend):
            needs.append(Need(late))
        return needs

    @property
    def build_system(self) -> BuildSystem:
        """Its backend, which by default is the one that runs a setup.py."""
        backend = self.pyproject.text("build-system", "build-backend") or _LEGACY_BACKEND
        return BuildSystem(backend, self.pyproject.entries("build-system", "backend-path"))

    def uv_sources(self, name: str) -> list[Table]:
        """Return the entries of [tool.uv.sources] for a normalised name."""
        for written, entries in self.pyproject.uv_sources().items():
            if canonicalize_name(written) == name:
                return entries
        return []
