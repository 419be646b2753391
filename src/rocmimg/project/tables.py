"""Takes values out of a parsed pyproject.toml, and reports those of the wrong type."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rocmimg.errors import InputError

#: The keys that lead to a value, such as ("project", "dependencies").
Place = tuple[str, ...]
Table = dict[str, Any]

_Value = TypeVar("_Value")
_TYPE_NAMES: dict[type, str] = {dict: "a table", list: "a list", str: "a string"}
_TABLES_OF_LISTS = (
    ("project", "optional-dependencies"),
    ("dependency-groups",),
    ("tool", "pdm", "dev-dependencies"),
)
_UV_REQUIREMENT_LISTS = (
    "override-dependencies",
    "constraint-dependencies",
    "build-constraint-dependencies",
    "dev-dependencies",
)


@dataclass(frozen=True)
class Pyproject:
    """The contents of a pyproject.toml. An absent value reads as an empty one."""

    contents: Table
    #: For messages.
    path: Path

    def table(self, *place: str) -> Table:
        """Return the table at this place."""
        return self._lookup(place, dict)

    def entries(self, *place: str) -> list[Any]:
        """Return the list at this place."""
        return self._lookup(place, list)

    def text(self, *place: str) -> str:
        """Return the string at this place."""
        return self._lookup(place, str)

    def _lookup(self, place: Place, kind: type[_Value]) -> _Value:
        parent = self.table(*place[:-1]) if len(place) > 1 else self.contents
        value = parent.get(place[-1], kind())
        if not isinstance(value, kind):
            raise InputError(f"{self.where(place)} must be {_TYPE_NAMES[kind]}", "Correct it.")
        return value

    def where(self, place: Place) -> str:
        """Name a place for a message."""
        return f"{self.path}: {'.'.join(place)}"

    def requirement_lists(self) -> dict[Place, list[Any]]:
        """Return every list of requirements. Only dependency groups hold anything but strings."""
        places: list[Place] = [("project", "dependencies"), ("build-system", "requires")]
        for parent in _TABLES_OF_LISTS:
            places += [(*parent, key) for key in self.table(*parent)]
        places += [("tool", "uv", key) for key in _UV_REQUIREMENT_LISTS]

        lists = {place: self.entries(*place) for place in places}
        for place, entries in lists.items():
            for entry in entries:
                if not isinstance(entry, str) and not _is_group_include(place, entry):
                    message = f"{self.where(place)} holds {entry!r}"
                    raise InputError(message, "Each entry must be a string.")
        return lists

    def uv_sources(self) -> dict[str, list[Table]]:
        """Return the entries of [tool.uv.sources], by the name as it is written."""
        sources = {}
        for name, value in self.table("tool", "uv", "sources").items():
            entries = value if isinstance(value, list) else [value]
            if not all(isinstance(entry, dict) for entry in entries):
                where = self.where(("tool", "uv", "sources", name))
                raise InputError(f"{where} must be a table or a list of tables", "Correct it.")
            sources[name] = entries
        return sources


def _is_group_include(place: Place, entry: object) -> bool:
    return place[0] == "dependency-groups" and isinstance(entry, dict) and "include-group" in entry
