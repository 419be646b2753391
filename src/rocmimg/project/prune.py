"""Rewrites a manifest so that nothing in it asks for a CUDA build. Comments and layout stay."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rocmimg.errors import InputError
from rocmimg.project import requirements_file
from rocmimg.project.findings import DROPPED, KEPT, Finding
from rocmimg.project.manifest import Manifest, lookup, requirement_lists, source_entries
from rocmimg.project.requirements_file import Line, parse_requirement
from rocmimg.project.rules import Rules, name_of
from rocmimg.recipe.model import Recipe
from rocmimg.secrets import redact
from rocmimg.system.textfiles import parse_toml, read_text

_INDEXES = "a project's own indexes serve CUDA builds; the host's index settings are used"
DISCARDED_UV_KEYS = {
    **dict.fromkeys(
        ("index", "index-url", "extra-index-url", "find-links", "index-strategy", "pip"), _INDEXES
    ),
    "torch-backend": "torch comes from the base",
    "prerelease": "it would let in pre-releases of everything; an explicit pin on one still works",
    "exclude-dependencies": "it would make installs skip a package in silence; the recipe has `drop`",
    "extra-build-dependencies": "builds use the base's torch; the recipe has `build-requires`",
    "extra-build-variables": "these steer CUDA builds; the recipe has `build-env`",
}


@dataclass
class Pruned:
    unedited: str
    #: Each change, with the table or file where it was made.
    changes: list[tuple[str, Finding]] = field(default_factory=list)
    #: Places in a TOML document, each with its new value or None to delete it.
    edits: list[tuple[tuple[str | int, ...], str | None]] = field(default_factory=list)

    @cached_property
    def text(self) -> str:
        """tomlkit is slow, so decisions are made on plain data, and it runs only when the text is wanted."""
        if not self.edits:
            return self.unedited
        import tomlkit

        document = tomlkit.parse(self.unedited)
        for (*parents, last), value in reversed(
            self.edits
        ):  # from the end, so that indexes stay true
            container: Any = document
            for key in parents:
                container = container[key]
            if value is None:
                del container[last]
            else:
                container[last] = value
        return tomlkit.dumps(document)


def prune_path(path: Path) -> Pruned:
    """A manifest, or a project folder's, by the policy alone. The result of a requirements file stands by itself."""
    if path.is_dir():
        manifest, listed = Manifest(path, path), path / "requirements.txt"
        if not manifest.path.exists() and not listed.exists():
            raise InputError(
                f"{path} has no pyproject.toml or requirements.txt",
                "Name a manifest; a setup.py cannot be pruned.",
            )
        path = listed if listed.exists() and not manifest.is_static else manifest.path
        path = next(iter(manifest.files_for(None)), path)
    rules = Rules(Recipe())
    if path.suffix.lower() == ".toml":
        return prune_file(path, rules)
    # Left as they are, included files would bring the CUDA builds back in.
    files = list(requirements_file.walk(path, Path(path.absolute().anchor)))
    lines = [
        line
        for _, lines, constraining in files
        if not constraining
        for line in lines
        if line.kind != "include"
    ]
    limits = [line for _, lines, constraining in files if constraining for line in lines]
    pruned = prune_lines(lines, path.name, rules)
    for _, change in prune_lines(limits, path.name, rules).changes:
        pruned.changes.append(
            (
                "-c",
                replace(
                    change,
                    action=KEPT,
                    reason="it is in a constraints file: prune that file too",
                    warning=True,
                ),
            )
        )
    return pruned


def prune_file(path: Path, rules: Rules) -> Pruned:
    if path.suffix.lower() == ".toml":
        return prune_pyproject(read_text(path), path, rules)
    return prune_lines(requirements_file.read_lines(path), path.name, rules)


def prune_lines(lines: list[Line], place: str, rules: Rules) -> Pruned:
    kept, changes = [], []
    for line in lines:
        if line.kind == "index":
            changes.append(
                (
                    place,
                    Finding(
                        DROPPED,
                        line.value.split()[0].partition("=")[0],
                        redact(line.value),
                        _INDEXES,
                    ),
                )
            )
            continue
        verdict = rules.decide(line.requirement) if line.requirement else None
        if verdict is None or verdict.finding.action == KEPT:
            kept.append(line.text)
            continue
        changes.append((place, verdict.finding))
        if verdict.written:
            kept.append(f"{verdict.written}{line.comment}")
    return Pruned("".join(f"{text}\n" for text in kept), changes)


def prune_pyproject(text: str, path: Path, rules: Rules) -> Pruned:
    table, pruned = parse_toml(text, path), Pruned(text)
    own_name = canonicalize_name(lookup(table, ("project", "name"), str, path))
    for place, entries in requirement_lists(table, path):
        for index, entry in enumerate(entries):
            requirement = (
                parse_requirement(entry, f"{path}: {'.'.join(place)}")
                if isinstance(entry, str)
                else None
            )
            if requirement is None or name_of(requirement) == own_name:
                continue
            verdict = (rules.for_building if place[0] == "build-system" else rules).decide(
                requirement
            )
            if verdict.finding.action != KEPT:
                pruned.changes.append((".".join(place), verdict.finding))
                pruned.edits.append(
                    ((*place, index), str(verdict.written) if verdict.written else None)
                )

    def discard(place: tuple[str | int, ...], name: str, reason: str) -> None:
        subject = ".".join(str(part) for part in ("tool", "uv", *place[:2]))
        pruned.changes.append(("tool.uv", Finding(DROPPED, name, subject, reason)))
        pruned.edits.append((("tool", "uv", *place), None))

    for key in lookup(table, ("tool", "uv"), dict, path):
        if key in DISCARDED_UV_KEYS:
            discard((key,), f"tool.uv.{key}", DISCARDED_UV_KEYS[key])
    for key, value in lookup(table, ("tool", "uv", "sources"), dict, path).items():
        _prune_source(
            key,
            source_entries(value, key, path),
            parse_requirement(key, f"{path}: tool.uv.sources"),
            rules,
            discard,
        )
    return pruned


def _prune_source(
    key: str,
    entries: list[dict[str, Any]],
    package: Requirement,
    rules: Rules,
    discard: Callable[[tuple[str | int, ...], str, str], None],
) -> None:
    name, verdict = name_of(package), rules.decide(package)
    from_index = [index for index, entry in enumerate(entries) if "index" in entry]
    if verdict.finding.action == DROPPED or name in rules.forced:
        discard(("sources", key), name, verdict.finding.reason)
    elif len(from_index) == len(entries):
        discard(("sources", key), name, _INDEXES)
    else:
        for index in from_index:
            discard(("sources", key, index), name, _INDEXES)
