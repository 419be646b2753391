"""Finds the package behind a file or a module, and the changed packages beneath a failure."""

from __future__ import annotations

import functools
import importlib.util
import json
import re
import sysconfig
from collections.abc import Sequence

from ..shared.check_model import Expected, first_few, top_level
from ..shared.dists import Dist, canonical, installed

MOST_SUSPECTS = 5
#: How a line of requirements begins.
REQUIRED_NAME = re.compile(r"[\w.-]*")


@functools.cache
def _owners() -> dict[str, Dist]:
    return {path: dist for dist in reversed(installed().values()) for path in dist.files()}


def owner_of(path: str) -> Dist | None:
    """Return the distribution that a file belongs to."""
    return _owners().get(path)


def raiser_of(files: Sequence[str]) -> Dist | None:
    """Return the distribution that an error came from, given its files, the outermost first.

    What Python's own library raises, as `subprocess` does, comes from whoever called it.
    """
    for path in reversed(files):
        if (owner := owner_of(path)) or not path.startswith(sysconfig.get_path("stdlib") + "/"):
            return owner
    return None


def provider_of(name: str) -> Dist | None:
    """Return the distribution whose top-level package a `module` or `module:attribute` is in."""
    spec = importlib.util.find_spec(top_level(name))
    return owner_of(str(spec.origin)) if spec else None


def what_changed(name: str, error: str, files: Sequence[str], expected: Expected) -> str:
    """Say what the build changed beneath a name that has stopped importing, and how to undo it.

    The packages that the error names or passed through come first, and else those it requires.
    """
    if expected.base is None:
        return ""
    before = expected.base
    dists = installed()
    now = {name: dist.version for name, dist in dists.items()}
    changed = {it for it in (*before, *now) if before.get(it) != now.get(it)}
    changed.difference_update(expected.project or ())
    words = set(re.findall(r"\w+", error.lower()))
    named = {it for it in changed if words & _names_of(it, dists.get(it))}
    passed_through = {owner.name for owner in map(owner_of, files) if owner} & changed
    required = _required_by(provider_of(name), dists) & changed
    suspects = named | passed_through or required & before.keys() or changed & before.keys()
    if not suspects:
        return ""
    moves = first_few(_move(it, before.get(it), now.get(it)) for it in sorted(suspects))
    moved = sorted(suspects & before.keys() & now.keys())[:MOST_SUSPECTS]
    pins = json.dumps([f"{it}=={before[it]}" for it in moved])
    return f". The build {moves}" + (f"; add = {pins} keeps the base's" if moved else "")


def _names_of(name: str, dist: Dist | None) -> set[str]:
    modules = dist.main_modules() if dist else []
    return {name.replace("-", "_"), *map(str.lower, modules)}


def _required_by(dist: Dist | None, dists: dict[str, Dist]) -> set[str]:
    """Return all that a package requires, directly or not, and what its own extras name."""
    found: set[str] = set()
    waiting = list(dist.requires) if dist else []
    while waiting:
        name = canonical(REQUIRED_NAME.findall(waiting.pop())[0])
        if name not in found and name in dists:
            waiting += [line for line in dists[name].requires if "extra" not in line]
        found.add(name)
    return found


def _move(name: str, before: str | None, now: str | None) -> str:
    if before is None:
        return f"added {name} {now}"
    if now is None:
        return f"removed {name} {before}"
    return f"changed {name} from {before} to {now}"
