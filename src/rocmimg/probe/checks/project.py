"""Checks that the project's own packages import, whether or not the recipe names them."""

from __future__ import annotations

import importlib.util
import re

from ..dists import Dist, installed
from ..vocabulary import Status
from .imports import import_each, judge_imports
from .model import Expected, Result, first_few

FIX = "Add what it lacks to the recipe; if the import needs a GPU, list it in `gpu-imports`."


def own_packages_import(expected: Expected) -> list[Result]:
    """Import each of the project's top-level packages that `imports` does not reach.

    A recipe with `imports` has said what training needs, so a fault in the rest only warns.
    """
    if expected.project is None:
        return []
    named = {re.split("[.:]", name)[0] for name in (*expected.imports, *expected.gpu_imports)}
    dists = installed()
    packages = set()
    for name in expected.project:
        if name in dists:
            packages.update(_packages_of(dists[name]))
    attempts = import_each(
        sorted(packages.difference(named, expected.rules["stray_modules"])),
        expected.import_timeout,
    )
    if not attempts:
        return []

    need_a_gpu = [name for name, attempt in attempts.items() if attempt.lacks_a_gpu(expected.rules)]
    for name in need_a_gpu:
        del attempts[name]
    result = judge_imports(attempts, FIX)
    if result.status is Status.FAILED and expected.imports:
        return [result._replace(status=Status.WARNING)]
    if result.status is Status.PASSED and need_a_gpu:
        detail = f"{first_few(need_a_gpu)} cannot be imported without a GPU; use `gpu-imports`"
        return [Result(Status.NOT_CHECKED, detail)]
    return [result]


def _packages_of(dist: Dist) -> list[str]:
    """Return its top-level packages. A lone module may be a script, which importing would run."""
    declared = (dist.source.read_text("top_level.txt") or "").split()
    packages = []
    for name in declared or [dist.name.replace("-", "_")]:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
        if spec and spec.origin and spec.submodule_search_locations:
            packages.append(name)
    return packages
