"""Reads what a project says about itself, without running any of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import InvalidName, canonicalize_name

from rocmimg.errors import InputError, nearest
from rocmimg.probe.requirements import parse_all
from rocmimg.project.requirements_file import parse_requirement
from rocmimg.system.textfiles import inside, read_text, read_toml

Place = tuple[str, ...]

_LEGACY_BACKEND = "setuptools.build_meta:__legacy__"
UV_LISTS = (
    "override-dependencies",
    "constraint-dependencies",
    "build-constraint-dependencies",
    "dev-dependencies",
)


@dataclass(frozen=True)
class Metadata:
    name: str
    version: str
    requires: list[str]
    requires_python: str | None = None
    extras: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str) -> Metadata:
        fields = HeaderParser().parsestr(text)
        if not fields["Name"] or not fields["Version"]:
            raise InputError(
                "a package's metadata has no name or version",
                "Check that it is a complete package.",
            )
        requires = [
            str(requirement) for requirement in parse_all(fields.get_all("Requires-Dist", []))
        ]
        extras: list[str] = [
            canonicalize_name(extra) for extra in fields.get_all("Provides-Extra", [])
        ]
        return cls(
            canonicalize_name(fields["Name"]),
            fields["Version"],
            requires,
            fields["Requires-Python"],
            extras,
        )


def lookup(table: Mapping[str, Any], place: Place, kind: type, path: Path) -> Any:
    """The value at `place`, or an empty one. Any other type there is the user's mistake."""
    value: Any = table
    for depth, key in enumerate(place, 1):
        expected = kind if depth == len(place) else dict
        value = value.get(key, expected())
        if not isinstance(value, expected):
            names: dict[type, str] = {dict: "a table", list: "a list", str: "a string"}
            raise InputError(
                f"{path}: {'.'.join(place[:depth])} must be {names[expected]}", "Correct it."
            )
    return value


def requirement_lists(table: Mapping[str, Any], path: Path) -> Iterator[tuple[Place, list[Any]]]:
    """Every list of requirements in a pyproject.toml. Only dependency groups may hold anything but strings."""
    places: list[Place] = [("project", "dependencies"), ("build-system", "requires")]
    for parent in (("project", "optional-dependencies"), ("dependency-groups",)):
        places += [(*parent, key) for key in lookup(table, parent, dict, path)]
    for place in (*places, *(("tool", "uv", key) for key in UV_LISTS)):
        entries = lookup(table, place, list, path)
        for entry in entries:
            is_include = (
                place[0] == "dependency-groups"
                and isinstance(entry, dict)
                and "include-group" in entry
            )
            if not isinstance(entry, str) and not is_include:
                raise InputError(
                    f"{path}: {'.'.join(place)} holds {entry!r}", "Each entry must be a string."
                )
        yield place, entries


class Manifest:
    """A project folder's pyproject.toml, which may be absent."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.folder, self.root, self.path = inside(folder, root), root, folder / "pyproject.toml"
        if not self.folder.is_dir():
            raise InputError(
                f"there is no folder {folder}", "Correct `subdirectory`, or the path that names it."
            )
        self.table = read_toml(inside(self.path, root)) if self.path.exists() else {}
        self.lists = dict(requirement_lists(self.table, self.path))
        self._dynamic = self.get(list, "project", "dynamic")

    def get(self, kind: type, *place: str) -> Any:
        return lookup(self.table, place, kind, self.path)

    def requirements(self, *place: str) -> list[Requirement]:
        entries = self.lists.get(place, [])
        return [
            parse_requirement(entry, f"{self.path}: {'.'.join(place)}")
            for entry in entries
            if isinstance(entry, str)
        ]

    @property
    def name(self) -> str | None:
        name = self.get(str, "project", "name")
        if not name and not self.get(dict, "project").keys() & {
            "dependencies",
            "version",
            "dynamic",
        }:
            return self.released.name if self.released else None
        try:
            return canonicalize_name(name, validate=True)
        except InvalidName as error:
            hint = "Give [project] a name of letters, digits, dots and dashes."
            raise InputError(
                f"{self.path}: project.name {name!r} is not a package's name", hint
            ) from error

    @property
    def released(self) -> Metadata | None:
        """An sdist's own record of its name and version."""
        file = self.folder / "PKG-INFO"
        return (
            Metadata.parse(inside(file, self.root).read_text("utf-8", "replace"))
            if file.is_file()
            else None
        )

    @property
    def version(self) -> str | None:
        return (
            self.get(str, "project", "version") or (self.released and self.released.version) or None
        )

    @property
    def installable(self) -> bool:
        if self.get(dict, "tool", "uv").get("package") is False:
            return False
        setup_cfg = self.folder / "setup.cfg"
        declared = setup_cfg.is_file() and "[metadata]" in read_text(inside(setup_cfg, self.root))
        backend = self.get(str, "build-system", "build-backend") or _LEGACY_BACKEND
        has_setup_py = (self.folder / "setup.py").is_file()
        return (
            "project" in self.table
            or has_setup_py
            or declared
            or not backend.startswith("setuptools")
        )

    @property
    def is_static(self) -> bool:
        """Whether the dependencies can be had without the build backend."""
        in_files = self.get(dict, "tool", "setuptools", "dynamic")
        dynamic = [key for key in ("dependencies", "optional-dependencies") if key in self._dynamic]
        return "project" in self.table and all(key in in_files for key in dynamic)

    @property
    def extras(self) -> dict[str, Place]:
        parents = [
            ("project", "optional-dependencies"),
            ("tool", "setuptools", "dynamic", "optional-dependencies"),
        ]
        return {
            canonicalize_name(key): (*parent, key)
            for parent in parents
            for key in self.get(dict, *parent)
        }

    def files_for(self, extra: str | None) -> list[Path]:
        """Requirements files that setuptools is told to read."""
        place = self.extras[extra] if extra else ("tool", "setuptools", "dynamic", "dependencies")
        files = self.get(dict, *place).get("file", []) if place[0] == "tool" else []
        return [self.folder / name for name in ([files] if isinstance(files, str) else files)]

    def group(self, name: str, parents: tuple[str, ...] = ()) -> Iterator[Requirement]:
        groups: dict[str, str] = {
            canonicalize_name(key): key for key in self.get(dict, "dependency-groups")
        }
        if name not in groups:
            hint = f"It has: {', '.join(groups) or 'none'}."
            raise InputError(
                f"{self.path} has no dependency group {name!r}.{nearest(name, groups)}", hint
            )
        if name in parents:
            raise InputError(
                f"{self.path}: dependency groups include each other: {' -> '.join((*parents, name))}",
                "Remove one.",
            )
        yield from self.requirements("dependency-groups", groups[name])
        for entry in self.lists["dependency-groups", groups[name]]:
            if isinstance(entry, dict):
                yield from self.group(
                    canonicalize_name(str(entry["include-group"])), (*parents, name)
                )

    @property
    def build_requires(self) -> list[Requirement]:
        if "requires" not in self.get(dict, "build-system"):
            return [Requirement("setuptools>=64"), Requirement("wheel")]
        requires = self.requirements("build-system", "requires")
        backend = self.build_system["backend"]
        # Backends ask for these only when they are called, and by then nothing may be resolved.
        late = {"hatchling.build": "editables", _LEGACY_BACKEND: "setuptools"}.get(backend)
        return requires + ([Requirement(late)] if late else [])

    @property
    def build_system(self) -> dict[str, Any]:
        backend = self.get(str, "build-system", "build-backend") or _LEGACY_BACKEND
        return {"backend": backend, "backend_path": self.get(list, "build-system", "backend-path")}

    def uv_sources(self, name: str) -> list[dict[str, Any]]:
        sources = self.get(dict, "tool", "uv", "sources")
        found: Any = next(
            (value for key, value in sources.items() if canonicalize_name(key) == name), []
        )
        return source_entries(found, name, self.path)


def require_extras(name: str, extras: Iterable[str], known: Collection[str]) -> None:
    for extra in extras:
        if extra not in known:
            raise InputError(
                f"{name} has no extra {extra!r}.{nearest(extra, known)}",
                f"It has: {', '.join(known) or 'none'}.",
            )


def source_entries(value: Any, name: str, path: Path) -> list[dict[str, Any]]:
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, dict) for entry in entries):
        raise InputError(
            f"{path}: tool.uv.sources.{name} must be a table or a list of tables", "Correct it."
        )
    return entries
