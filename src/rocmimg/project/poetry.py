"""Reads [tool.poetry] as requirements and origins, with Poetry's own library."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from rocmimg.errors import InputError
from rocmimg.project.need import Need
from rocmimg.project.tables import Place, Pyproject, Table
from rocmimg.system.indexes import Index, Role

MAIN = ("tool", "poetry", "dependencies")
_GROUPS = ("tool", "poetry", "group")
_OLD_DEV_GROUP = ("tool", "poetry", "dev-dependencies")


@dataclass(frozen=True)
class PoetryDependency:
    """One entry of a table of dependencies. A name with several constraints has several."""

    #: The keys, and perhaps the list position, that lead to it.
    position: tuple[str | int, ...]
    need: Need
    #: Only an extra installs it.
    optional: bool
    #: The name of the index that it is pinned to.
    source: str | None
    #: It is a range alone, and not a table.
    is_plain_text: bool


def group_places(pyproject: Pyproject) -> dict[str, Place]:
    """Return where the dependencies of each group are, by its normalised name."""
    places: dict[str, Place] = {}
    if pyproject.table(*_OLD_DEV_GROUP):
        places["dev"] = _OLD_DEV_GROUP
    for name in pyproject.table(*_GROUPS):
        places[canonicalize_name(name)] = (*_GROUPS, name, "dependencies")
    return places


def dependencies(pyproject: Pyproject, place: Place) -> Iterator[PoetryDependency]:
    """Yield the entries of one table, but for the one on Python itself."""
    for name, value in pyproject.table(*place).items():
        if name == "python":
            continue
        if isinstance(value, list):
            for number, entry in enumerate(value):
                yield _dependency(pyproject, (*place, name), entry, number)
        else:
            yield _dependency(pyproject, (*place, name), value)


def requires_python(pyproject: Pyproject) -> str:
    """Return the range of Python versions in the standard form. Empty if there is none."""
    constraint = pyproject.table(*MAIN).get("python")
    if not constraint or "|" in str(constraint):  # a union has no standard form
        return ""
    return str(_dependency(pyproject, (*MAIN, "python"), constraint).need.specifier)


def indexes(pyproject: Pyproject) -> list[Index]:
    """Return [[tool.poetry.source]]. The entry for the public index has no address."""
    entries = pyproject.entries("tool", "poetry", "source")
    found = []
    for entry in entries:
        if not isinstance(entry, dict):
            where = pyproject.where(("tool", "poetry", "source"))
            raise InputError(f"{where} must be a list of tables", "Correct it.")
        if "url" in entry:
            role = Role.EXPLICIT if entry.get("priority") == "explicit" else Role.FIRST
            found.append(Index(str(entry["url"]), role, name=str(entry.get("name", ""))))
    return found


def _dependency(
    pyproject: Pyproject, place: Place, value: object, number: int | None = None
) -> PoetryDependency:
    from poetry.core.factory import Factory  # slow to import, and few projects need it

    where = pyproject.where(place)
    if not isinstance(value, (str, dict)):
        raise InputError(f"{where} must be a string or a table", "Correct it.")
    table: Table = {"version": value} if isinstance(value, str) else value
    # The library would look at a path, which may not be inside the project. That is done later.
    understood = {key: entry for key, entry in table.items() if key not in ("path", "file")}
    if not understood.keys() & {"git", "url", "version"}:
        understood["version"] = "*"
    try:
        text = Factory.create_dependency(place[-1], understood).to_pep_508()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{where} is not a dependency: {error}", "Correct it.") from error
    # A union of ranges has no standard form. Its last part is the one that Poetry tries first.
    need = Need.parse(re.sub(r"\([^()]*\|\| ", "(", text), where)
    if path := table.get("path") or table.get("file"):
        need = need.at(f"file:{path}")
    position: tuple[str | int, ...] = place if number is None else (*place, number)
    return PoetryDependency(
        position, need, bool(table.get("optional")), table.get("source"), isinstance(value, str)
    )
