"""Reads which release of a serving engine a source asks for, without running anything."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from pathlib import Path

from rocmimg.errors import InputError
from rocmimg.project.bases import known_bases
from rocmimg.project.manifest import Manifest
from rocmimg.project.need import Need
from rocmimg.project.requirements_file import read_lines
from rocmimg.recipe.model import Recipe


def serving_requirement(root: Path, recipe: Recipe) -> Need | None:
    """Return the source's requirement of the engine that the base's repository is named after."""
    assert recipe.source
    repository = str(recipe.base).rpartition(":")[0]
    engines = {base.engine for base in known_bases() if base.is_named_by(repository)}
    for need in _needs(root / recipe.source.subdirectory, root, recipe):
        if need.name in engines and need.specifier:
            return need
    return None


def _needs(folder: Path, root: Path, recipe: Recipe) -> Iterator[Need]:
    """Yield what the recipe installs first, and then what else the project mentions."""
    manifest = Manifest(folder, root)
    for extra in (*recipe.extras, None):
        if extra is None or extra in manifest.extras:
            yield from manifest.needs_for(extra)
    for name in recipe.requirements or ["requirements.txt"]:
        if (folder / name).is_file():
            yield from (line.need for line in read_lines(folder / name) if line.need)
    yield from manifest.every_need()
    if (folder / "setup.py").is_file():
        yield from _literals_of(folder / "setup.py")


def _literals_of(script: Path) -> Iterator[Need]:
    try:
        tree = ast.parse(script.read_bytes())
    except (SyntaxError, ValueError):  # the plan will run it, in the base's own Python
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            with contextlib.suppress(InputError):  # most of its texts are no requirement
                yield Need.parse(node.value)
