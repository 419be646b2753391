"""Rewrites a manifest so that nothing in it asks for a CUDA build. Comments and layout stay."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from rocmimg.errors import InputError
from rocmimg.project.findings import Action, Finding
from rocmimg.project.manifest import Manifest
from rocmimg.project.need import Need
from rocmimg.project.requirements_file import Line, LineKind, read_lines, read_with_includes
from rocmimg.project.rules import RequirementRules
from rocmimg.project.tables import Pyproject
from rocmimg.recipe.model import Recipe
from rocmimg.secrets import redact
from rocmimg.system.textfiles import parse_toml, read_text

#: The keys and list positions that lead to a value in a TOML document.
Position = tuple[str | int, ...]

_INDEXES = "a project's own indexes serve CUDA builds; the host's index settings are used"
DISCARDED_UV_KEYS = {
    "index": _INDEXES,
    "index-url": _INDEXES,
    "extra-index-url": _INDEXES,
    "find-links": _INDEXES,
    "index-strategy": _INDEXES,
    "pip": _INDEXES,
    "torch-backend": "torch comes from the base",
    "prerelease": "it would let in pre-releases of everything; an explicit pin on one still works",
    "exclude-dependencies": (
        "it would make installs skip a package in silence; the recipe has `drop`"
    ),
    "extra-build-dependencies": "builds use the base's torch; the recipe has `build-requires`",
    "extra-build-variables": "these steer CUDA builds; the recipe has `build-env`",
}


@dataclass(frozen=True)
class Change:
    """One change to a manifest."""

    #: The table or file where it was made.
    place: str
    finding: Finding
    #: False for a dependency, which concerns a plan only if its extra or group is chosen.
    always_matters: bool = False

    def to_json(self) -> dict[str, object]:
        """Return the change as `--json` prints it."""
        return {"place": self.place, **self.finding.to_json()}


@dataclass
class Pruned:
    """A manifest's new text, and how it differs from the old."""

    unedited: str
    changes: list[Change] = field(default_factory=list)
    #: For a TOML document, the new value at each position, or None to delete it.
    edits: list[tuple[Position, str | None]] = field(default_factory=list)

    @cached_property
    def text(self) -> str:
        """The new text.

        tomlkit is slow, so decisions are made on plain data, and it runs only when this is read.
        """
        if not self.edits:
            return self.unedited
        import tomlkit

        document = tomlkit.parse(self.unedited)
        # From the end, so that a deletion does not move the list positions that are still to come.
        for position, value in reversed(self.edits):
            container: Any = document
            for key in position[:-1]:
                container = container[key]
            if value is None:
                del container[position[-1]]
            else:
                container[position[-1]] = value
        return tomlkit.dumps(document)


def prune_path(path: Path) -> Pruned:
    """Prune a manifest, or a project folder's, by the policy alone and with no base."""
    if path.is_dir():
        path = _main_manifest(path)
    rules = RequirementRules(Recipe())
    if path.suffix.lower() == ".toml":
        return prune_file(path, rules)
    return _prune_with_includes(path, rules)


def _main_manifest(folder: Path) -> Path:
    """Return the file in which a project lists its dependencies."""
    manifest = Manifest(folder, folder)
    requirements = folder / "requirements.txt"
    if not manifest.path.exists() and not requirements.exists():
        message = f"{folder} has no pyproject.toml or requirements.txt"
        raise InputError(message, "Name a manifest; a setup.py cannot be pruned.")
    if files := manifest.files_for(None):
        return files[0]
    if requirements.exists() and not manifest.is_static:
        return requirements
    return manifest.path


def _prune_with_includes(path: Path, rules: RequirementRules) -> Pruned:
    """Give one file that stands by itself, since an include would bring CUDA builds back in."""
    requirements = []
    constraints = []
    for file in read_with_includes(path, Path(path.absolute().anchor)):
        if file.is_constraints:
            constraints += file.lines
        else:
            requirements += [line for line in file.lines if line.kind is not LineKind.INCLUDE]
    pruned = prune_lines(requirements, path.name, rules)
    for change in prune_lines(constraints, path.name, rules).changes:
        reason = "it is in a constraints file: prune that file too"
        finding = replace(change.finding, action=Action.KEPT, reason=reason, warning=True)
        pruned.changes.append(Change("-c", finding))
    return pruned


def prune_file(path: Path, rules: RequirementRules) -> Pruned:
    """Prune one pyproject.toml or requirements file."""
    if path.suffix.lower() == ".toml":
        return prune_pyproject(read_text(path), path, rules)
    return prune_lines(read_lines(path), path.name, rules)


def prune_lines(lines: list[Line], place: str, rules: RequirementRules) -> Pruned:
    """Prune the lines of a requirements file. `place` names the file in the changes."""
    kept = []
    changes = []
    for line in lines:
        if line.kind is LineKind.OPTION:
            flag = line.value.split()[0].partition("=")[0]
            finding = Finding(Action.DROPPED, flag, redact(line.value), _INDEXES)
            changes.append(Change(place, finding, always_matters=True))
            continue
        verdict = rules.decide(line.need) if line.need else None
        if verdict is None or verdict.finding.action is Action.KEPT:
            kept.append(line.text)
            continue
        changes.append(Change(place, verdict.finding))
        if verdict.written:
            kept.append(f"{verdict.written}{line.comment}")
    return Pruned("".join(f"{text}\n" for text in kept), changes)


def prune_pyproject(text: str, path: Path, rules: RequirementRules) -> Pruned:
    """Prune the text of a pyproject.toml. `path` names it in messages."""
    pyproject = Pyproject(parse_toml(text, path), path)
    pruned = Pruned(text)
    _prune_requirement_lists(pyproject, rules, pruned)
    for key in pyproject.table("tool", "uv"):
        if key in DISCARDED_UV_KEYS:
            _discard_uv_setting(pruned, (key,), f"tool.uv.{key}", DISCARDED_UV_KEYS[key])
    _prune_uv_sources(pyproject, rules, pruned)
    return pruned


def _prune_requirement_lists(pyproject: Pyproject, rules: RequirementRules, pruned: Pruned) -> None:
    own_name = canonicalize_name(pyproject.text("project", "name"))
    for place, entries in pyproject.requirement_lists().items():
        own_rules = rules.for_building if place[0] == "build-system" else rules
        always_matters = place[0] in ("build-system", "tool")
        for position, entry in enumerate(entries):
            if not isinstance(entry, str):
                continue
            need = Need.parse(entry, pyproject.where(place))
            verdict = own_rules.decide(need)
            if need.name == own_name or verdict.finding.action is Action.KEPT:
                continue
            pruned.changes.append(Change(".".join(place), verdict.finding, always_matters))
            new_value = str(verdict.written) if verdict.written else None
            pruned.edits.append(((*place, position), new_value))


def _prune_uv_sources(pyproject: Pyproject, rules: RequirementRules, pruned: Pruned) -> None:
    for key, entries in pyproject.uv_sources().items():
        need = Need.parse(key, pyproject.where(("tool", "uv", "sources")))
        finding = rules.decide(need).finding
        from_index = [position for position, entry in enumerate(entries) if "index" in entry]
        if finding.action is Action.DROPPED or need.name in rules.forced:
            _discard_uv_setting(pruned, ("sources", key), need.name, finding.reason)
        elif len(from_index) == len(entries):
            _discard_uv_setting(pruned, ("sources", key), need.name, _INDEXES)
        else:
            for position in from_index:
                _discard_uv_setting(pruned, ("sources", key, position), need.name, _INDEXES)


def _discard_uv_setting(pruned: Pruned, position: Position, name: str, reason: str) -> None:
    """Delete what is at `position` within [tool.uv]."""
    subject = ".".join(str(part) for part in ("tool", "uv", *position[:2]))
    finding = Finding(Action.DROPPED, name, subject, reason)
    pruned.changes.append(Change("tool.uv", finding, always_matters=True))
    pruned.edits.append((("tool", "uv", *position), None))
