"""Rewrites a manifest so that nothing in it asks for a CUDA build. Comments and layout stay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rocmimg.errors import InputError
from rocmimg.policy import load_policy
from rocmimg.project.findings import Action, Finding
from rocmimg.project.indexes import reason_to_discard
from rocmimg.project.manifest import Manifest
from rocmimg.project.prune_pyproject import prune_pyproject
from rocmimg.project.pruned import Change, Pruned, is_for_an_image, logins_removed
from rocmimg.project.requirements_file import (
    Line,
    LineKind,
    read_lines,
    read_with_includes,
)
from rocmimg.project.rules import RequirementRules
from rocmimg.recipe.model import Recipe
from rocmimg.secrets import has_credentials, redact, without_credentials
from rocmimg.system.indexes import Index
from rocmimg.system.textfiles import read_text

#: These would let pre-releases into later installs, or make them fail on a changed line.
_REMOVED_OPTIONS = ("--pre", "--require-hashes")
#: Manifests of other kinds, which are not lists of requirements.
_NOT_PRUNABLE = (".py", ".cfg", ".yml", ".yaml", ".lock", ".json")


def prune_path(path: Path) -> Pruned:
    """Prune a manifest, or a project folder's, by the policy alone and with no base."""
    if path.is_dir():
        path = _main_manifest(path)
    if path.suffix.lower() in _NOT_PRUNABLE or path.name == "Pipfile":
        hint = "Name a pyproject.toml or a requirements file. `rocmimg plan` also reads setup.py."
        raise InputError(f"{path} is not a kind of manifest that can be pruned", hint)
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


def prune_file(path: Path, rules: RequirementRules, inherited: Sequence[Index] = ()) -> Pruned:
    """Prune one pyproject.toml or requirements file. `inherited` are its workspace's indexes."""
    if path.suffix.lower() == ".toml":
        return prune_pyproject(read_text(path), path, rules, inherited)
    return prune_lines(read_lines(path), path.name, rules)


def prune_lines(lines: list[Line], place: str, rules: RequirementRules) -> Pruned:
    """Prune the lines of a requirements file. `place` names the file in the changes."""
    kept = []
    changes = []
    for line in lines:
        if reason := _reason_to_remove(line, rules):
            subject = redact(f"{line.flag} {line.value}".strip())
            finding = Finding(Action.DROPPED, line.flag, subject, reason)
            changes.append(Change(place, finding, always_matters=True))
            continue
        verdict = rules.decide(line.need) if line.need else None
        if verdict is None or verdict.finding.action is Action.KEPT:
            kept.append(line.text)
            continue
        changes.append(Change(place, verdict.finding))
        if verdict.written:
            kept.append(f"{verdict.written}{line.comment}")
    if is_for_an_image(rules) and any(map(has_credentials, kept)):
        kept = [without_credentials(text) for text in kept]
        changes.append(logins_removed(place))
    return Pruned("".join(f"{text}\n" for text in kept), changes)


def _reason_to_remove(line: Line, rules: RequirementRules) -> str | None:
    if line.index:
        return reason_to_discard(line.index.url, rules.recipe)
    if line.flag in _REMOVED_OPTIONS:
        return load_policy().projects.unused_pip_options[line.flag]
    return None
