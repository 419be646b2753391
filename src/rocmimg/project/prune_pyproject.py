"""Prunes a pyproject.toml: its standard tables, and those of uv, Poetry and PDM."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from rocmimg.policy import load_policy
from rocmimg.project import poetry
from rocmimg.project.findings import Action, Finding
from rocmimg.project.indexes import declared_indexes, reason_to_discard
from rocmimg.project.need import Need
from rocmimg.project.pruned import Change, Position, Pruned, is_for_an_image, logins_removed
from rocmimg.project.requirements_file import (
    need_in_list,
)
from rocmimg.project.rules import RequirementRules
from rocmimg.project.tables import Place, Pyproject
from rocmimg.secrets import has_credentials, without_credentials
from rocmimg.system.indexes import Index, plain_address
from rocmimg.system.textfiles import parse_toml

_LISTS_OF_INDEXES = (
    ("tool", "uv", "index"),
    ("tool", "uv", "extra-index-url"),
    ("tool", "uv", "find-links"),
    ("tool", "poetry", "source"),
    ("tool", "pdm", "source"),
)


def prune_pyproject(
    text: str, path: Path, rules: RequirementRules, inherited: Sequence[Index] = ()
) -> Pruned:
    """Prune the text of a pyproject.toml. `path` names it in messages."""
    pyproject = Pyproject(parse_toml(text, path), path)
    pruner = _PyprojectPruner(pyproject, rules, Pruned(text), inherited)
    pruner.prune_requirement_lists()
    pruner.prune_poetry_dependencies()
    pruner.prune_uv_settings()
    pruner.prune_uv_sources()
    pruner.prune_indexes()
    if is_for_an_image(rules):
        pruner.remove_logins()
    return pruner.pruned


class _PyprojectPruner:
    """Collects the edits to one pyproject.toml. Those to one list go in the order of the list."""

    def __init__(
        self,
        pyproject: Pyproject,
        rules: RequirementRules,
        pruned: Pruned,
        inherited: Sequence[Index],
    ) -> None:
        self.pruned = pruned
        self._pyproject = pyproject
        self._rules = rules
        #: Why each named index is discarded, or None if it stays.
        self._verdicts_on_indexes = {
            index.name: reason_to_discard(index.url, rules.recipe)
            for index in (*inherited, *declared_indexes(pyproject))
        }

    def _delete(self, position: Position, name: str, subject: str, reason: str) -> None:
        finding = Finding(Action.DROPPED, name, subject, reason)
        place = ".".join(map(str, position[:2]))
        self.pruned.changes.append(Change(place, finding, always_matters=True))
        self.pruned.edits.append((position, None))

    def prune_requirement_lists(self) -> None:
        """Drop and override the entries of every list of requirements."""
        own_name = canonicalize_name(self._pyproject.text("project", "name"))
        for place, entries in self._pyproject.requirement_lists().items():
            rules = self._rules
            if place[0] == "build-system" or place[-1] == "build-constraint-dependencies":
                rules = rules.for_building
            always_matters = place[0] == "build-system" or place[:2] == ("tool", "uv")
            for position, entry in enumerate(entries):
                if not isinstance(entry, str):
                    continue
                need = need_in_list(entry, self._pyproject.where(place))
                verdict = rules.decide(need)
                if need.name == own_name or verdict.finding.action is Action.KEPT:
                    continue
                self.pruned.changes.append(Change(".".join(place), verdict.finding, always_matters))
                new_value = str(verdict.written) if verdict.written else None
                self.pruned.edits.append(((*place, position), new_value))

    def prune_poetry_dependencies(self) -> None:
        """Do the same in Poetry's tables, where a dependency is a key."""
        deleted = set()
        for place in (poetry.MAIN, *poetry.group_places(self._pyproject).values()):
            for entry in poetry.dependencies(self._pyproject, place):
                key_position = entry.position[: len(place) + 1]
                if key_position not in deleted and self._prune_poetry_entry(entry, place):
                    deleted.add(key_position)
                    self.pruned.edits.append((key_position, None))
        # Poetry refuses an extra that names a dependency which is not there.
        gone = {canonicalize_name(str(key[-1])) for key in deleted if key[:-1] == poetry.MAIN}
        extras = ("tool", "poetry", "extras")
        for extra in self._pyproject.table(*extras):
            for position, name in enumerate(self._pyproject.entries(*extras, extra)):
                if canonicalize_name(str(name)) in gone:
                    self.pruned.edits.append(((*extras, extra, position), None))

    def _prune_poetry_entry(self, entry: poetry.PoetryDependency, place: Place) -> bool:
        """Edit one entry, or return True if its whole key is to be deleted."""
        verdict = self._rules.decide(entry.need)
        if verdict.finding.action is not Action.KEPT:
            self.pruned.changes.append(Change(".".join(place), verdict.finding))
            # Poetry's form of an address is its own. The image has the package all the same.
            if verdict.written is None or verdict.written.url or entry.need.url:
                return True
            version = entry.position if entry.is_plain_text else (*entry.position, "version")
            self.pruned.edits.append((version, str(verdict.written.specifier) or "*"))
        if entry.source and self._verdicts_on_indexes.get(entry.source):
            self.pruned.edits.append(((*entry.position, "source"), None))
        return False

    def prune_uv_settings(self) -> None:
        """Delete the keys of [tool.uv] that would steer later installs."""
        reasons = load_policy().projects.removed_uv_keys
        for key in self._pyproject.table("tool", "uv"):
            if key in reasons:
                self._delete(("tool", "uv", key), f"tool.uv.{key}", f"tool.uv.{key}", reasons[key])

    def prune_uv_sources(self) -> None:
        """Delete the sources of what is dropped or replaced, and pins to discarded indexes."""
        for key, entries in self._pyproject.uv_sources().items():
            position = ("tool", "uv", "sources", key)
            subject = ".".join(position)
            need = Need.parse(key, self._pyproject.where(position[:-1]))
            finding = self._rules.decide(need).finding
            forced = self._rules.forced.get(need.name)
            # The recipe's version replaces an address, but is looked for on the same index.
            is_replaced = forced and (forced.need.url or not any("index" in e for e in entries))
            if finding.action is Action.DROPPED or is_replaced:
                self._delete(position, need.name, subject, finding.reason)
                continue
            reasons = [self._verdicts_on_indexes.get(str(entry.get("index"))) for entry in entries]
            if entries and all(reasons):
                self._delete(position, need.name, subject, f"its index is discarded: {reasons[0]}")
                continue
            for number, reason in enumerate(reasons):
                if reason:
                    reason = f"its index is discarded: {reason}"
                    self._delete((*position, number), need.name, subject, reason)

    def prune_indexes(self) -> None:
        """Delete the indexes that serve GPU builds, and those that the recipe ignores."""
        for place in _LISTS_OF_INDEXES:
            entries = self._pyproject.entries(*place)
            urls = [entry.get("url", "") if isinstance(entry, dict) else entry for entry in entries]
            reasons = [reason_to_discard(str(url), self._rules.recipe) for url in urls]
            name = ".".join(place)
            for reason in dict.fromkeys(filter(None, reasons)):
                discarded = [url for url, why in zip(urls, reasons, strict=True) if why == reason]
                subject = f"{name}: {', '.join(map(plain_address, discarded))}"
                finding = Finding(Action.DROPPED, name, subject, reason)
                self.pruned.changes.append(
                    Change(".".join(place[:2]), finding, always_matters=True)
                )
            if entries and all(reasons):
                self.pruned.edits.append((place, None))
            else:
                numbers = [number for number, reason in enumerate(reasons) if reason]
                self.pruned.edits += [((*place, number), None) for number in numbers]
        place = ("tool", "uv", "index-url")
        url = self._pyproject.text(*place)
        if why := reason_to_discard(url, self._rules.recipe):
            self._delete(place, ".".join(place), f"tool.uv.index-url: {plain_address(url)}", why)

    def remove_logins(self) -> None:
        """Take logins and tokens out of every string. As the last edits, these are made first."""
        strings = _strings_in(self._pyproject.contents, ())
        edits = [(at, without_credentials(text)) for at, text in strings if has_credentials(text)]
        if edits:
            self.pruned.edits += edits
            self.pruned.changes.append(logins_removed(self._pyproject.path.name))


def _strings_in(value: object, position: Position) -> Iterator[tuple[Position, str]]:
    if isinstance(value, str):
        yield position, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _strings_in(inner, (*position, key))
    elif isinstance(value, list):
        for number, inner in enumerate(value):
            yield from _strings_in(inner, (*position, number))
