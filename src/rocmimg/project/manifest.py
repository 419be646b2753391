"""Reads what a project says about itself, without running any of it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from packaging.dependency_groups import DependencyGroupResolver
from packaging.errors import ExceptionGroup
from packaging.utils import InvalidName, canonicalize_name

from rocmimg.errors import InputError, nearest
from rocmimg.project.metadata import Metadata
from rocmimg.project.need import Need
from rocmimg.project.tables import Place, Pyproject, Table
from rocmimg.system.textfiles import inside, plain_spaces, read_text, read_toml

_LEGACY_BACKEND = "setuptools.build_meta:__legacy__"
#: Backends ask for these only when they are called, and by then nothing may be resolved.
_ASKED_FOR_LATE = {"hatchling.build": "editables", _LEGACY_BACKEND: "setuptools"}
_SETUPTOOLS_DYNAMIC = ("tool", "setuptools", "dynamic")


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
        self.folder = inside(folder, root)
        self.root = root
        self.path = folder / "pyproject.toml"
        if not self.folder.is_dir():
            hint = "Correct `subdirectory`, or the path that names it."
            raise InputError(f"there is no folder {folder}", hint)
        contents = read_toml(inside(self.path, root)) if self.path.exists() else {}
        self.pyproject = Pyproject(contents, self.path)
        self._lists = self.pyproject.requirement_lists()
        self._dynamic = self.pyproject.entries("project", "dynamic")

    def needs(self, *place: str) -> list[Need]:
        """Return the requirements in the list at this place."""
        where = self.pyproject.where(place)
        entries = self._lists.get(place, [])
        return [Need.parse(entry, where) for entry in entries if isinstance(entry, str)]

    @property
    def name(self) -> str | None:
        """The normalised name, if it can be had without the build backend."""
        name = self.pyproject.text("project", "name")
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
        return self.pyproject.text("project", "requires-python")

    @property
    def released(self) -> Metadata | None:
        """An sdist's own record of its name and version."""
        file = self.folder / "PKG-INFO"
        if not file.is_file():
            return None
        return Metadata.parse(inside(file, self.root).read_text("utf-8", "replace"))

    @property
    def installable(self) -> bool:
        """Whether the folder is a package, rather than scripts with a list of requirements."""
        if self.pyproject.table("tool", "uv").get("package") is False:
            return False
        if "project" in self.pyproject.contents or (self.folder / "setup.py").is_file():
            return True
        setup_cfg = self.folder / "setup.cfg"
        if setup_cfg.is_file() and "[metadata]" in read_text(inside(setup_cfg, self.root)):
            return True
        return not self.build_system.backend.startswith("setuptools")

    @property
    def is_static(self) -> bool:
        """Whether the dependencies can be had without the build backend."""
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
        return places

    def needs_for(self, extra: str | None) -> list[Need]:
        """Return the requirements that are listed for an extra or, with None, for the project."""
        if extra:
            return self.needs(*self.extras[extra])
        return self.needs("project", "dependencies")

    def files_for(self, extra: str | None) -> list[Path]:
        """Return the requirements files that setuptools reads for an extra, or for the project."""
        place = self.extras[extra] if extra else (*_SETUPTOOLS_DYNAMIC, "dependencies")
        if place[0] != "tool":
            return []
        names = self.pyproject.table(*place).get("file", [])
        if isinstance(names, str):
            names = [names]
        return [self.folder / name for name in names]

    def group(self, name: str) -> list[Need]:
        """Return the requirements of a dependency group, and of those that it includes."""
        groups = {}
        for key, entries in self.pyproject.table("dependency-groups").items():
            groups[key] = [plain_spaces(e) if isinstance(e, str) else e for e in entries]
        known = [canonicalize_name(key) for key in groups]
        if name not in known:
            message = f"{self.path} has no dependency group {name!r}.{nearest(name, known)}"
            raise InputError(message, f"It has: {', '.join(known) or 'none'}.")
        try:
            return [Need.of(entry) for entry in DependencyGroupResolver(groups).resolve(name)]
        except ExceptionGroup as errors:
            problem = str(errors.exceptions[0]).splitlines()[0]
            hint = "Correct [dependency-groups]."
            raise InputError(f"{self.path}: {problem}", hint) from errors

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
