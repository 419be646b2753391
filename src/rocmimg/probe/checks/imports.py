"""Checks that modules import, from the working directory as a user's Python would see it."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from ..cpus import usable_cpus
from ..dists import Dist, installed
from ..evidence import library_stem
from ..vocabulary import Status
from .catalogue import HIP_RUNTIME
from .model import MAX_ERROR_LENGTH, Expected, Result, first_few
from .process import ERROR_LINE, TRACEBACK_LINES, ChildExit, run_python

IMPORTS_PER_CPU = 2
MOST_IMPORTS_AT_ONCE = 8
#: A line of a traceback that names a file.
FRAME_LINE = re.compile(r'\s+File "(/.+?)"')
#: Imports a `module` or a `module:attribute`, and answers with the libraries that are then loaded.
IMPORT_SCRIPT = """
import functools, gc, importlib, json, os, sys
gc.set_threshold(100_000)  # importing makes many objects and almost no garbage
name, _, attribute = sys.argv[1].partition(":")
module = importlib.import_module(name)
if getattr(module, "__file__", None) is None and hasattr(module, "__path__"):
    sys.exit(f"{name} resolved to an empty namespace package at {list(module.__path__)[0]}")
functools.reduce(getattr, filter(None, attribute.split(".")), module)
with open("/proc/self/maps") as maps, open(sys.argv[2], "w") as answer:
    libraries = {line.split(None, 5)[-1].strip() for line in maps if ".so" in line}
    json.dump(sorted(libraries), answer)
os._exit(0)
"""


def modules_import(expected: Expected) -> list[Result]:
    """Check that the recipe's `imports` work, or else torch. This reports `hip-runtime` too."""
    attempts = import_each(expected.imports or ["torch"], expected.import_timeout)
    fix = (
        "Add or pin the package in the recipe; if the import needs a GPU, move it to `gpu-imports`."
    )
    imports = judge_imports(attempts, fix)
    hip_runtime = _one_hip_runtime(attempts, expected)
    return [imports, hip_runtime._replace(id=HIP_RUNTIME)]


def gpu_modules_import(expected: Expected) -> list[Result]:
    """Check that the recipe's `gpu-imports` work, if it has any."""
    if not expected.gpu_imports:
        return []
    attempts = import_each(expected.gpu_imports, expected.import_timeout)
    return [judge_imports(attempts, "Add or pin the package in the recipe.")]


def import_each(names: list[str], seconds: int) -> dict[str, ChildExit]:
    """Import each name in a process of its own."""
    workers = min(IMPORTS_PER_CPU * usable_cpus(), MOST_IMPORTS_AT_ONCE)
    with ThreadPoolExecutor(workers) as pool:
        attempts = pool.map(lambda name: run_python(["-c", IMPORT_SCRIPT, name], seconds), names)
        return dict(zip(names, attempts, strict=True))


def judge_imports(attempts: dict[str, ChildExit], fix: str) -> Result:
    """Pass if every import worked. Otherwise give each cause, and `fix` as the next step."""
    problems = []
    printed = []
    for name, attempt in attempts.items():
        if attempt.answer is None:
            problems.append(f"{name}: {cause_of(attempt)}")
            printed += [f"import {name}", *attempt.output[-TRACEBACK_LINES:]]
    if any(attempt.timed_out for attempt in attempts.values()):
        fix = "If it is only slow, raise the recipe's `import-timeout`, or pass --import-timeout."
    if problems:
        return Result(Status.FAILED, f"{'; '.join(problems)}. {fix}", traceback="\n".join(printed))
    return Result(Status.PASSED, first_few(attempts, limit=12))


def cause_of(attempt: ChildExit) -> str:
    """Say why an import failed, and in which package.

    Lazy importers wrap the real error, which is then the first of the chain.
    """
    if attempt.timed_out:
        return attempt.trouble
    innermost_file = None
    for line in attempt.output:
        if frame := FRAME_LINE.match(line):
            innermost_file = frame[1]
        elif ERROR_LINE.match(line):
            cause = line[:MAX_ERROR_LENGTH]
            if innermost_file and (owner := _owner_of(innermost_file)):
                cause += f" (raised in {owner})"
            return cause
    return " ".join([*attempt.output[-1:], f"({attempt.trouble})"])


def _owner_of(path: str) -> Dist | None:
    for dist in installed().values():
        if path in dist.files():
            return dist
    return None


def _one_hip_runtime(attempts: dict[str, ChildExit], expected: Expected) -> Result:
    """Warn if the imports, taken together, load two copies of a ROCm runtime library."""
    if HIP_RUNTIME in expected.skip:
        return Result(Status.NOT_CHECKED, f"skipped by --skip-check {HIP_RUNTIME}")
    if all(attempt.answer is None for attempt in attempts.values()):
        return Result(Status.NOT_CHECKED, "nothing could be imported")
    copies = defaultdict(set)
    for attempt in attempts.values():
        for path in attempt.answer or ():
            stem = library_stem(path)
            if stem in expected.rules["runtime_libraries"]:
                copies[stem].add(os.path.realpath(path))
    doubled = [" and ".join(sorted(paths)) for paths in copies.values() if len(paths) > 1]
    if doubled:
        fix = "Check LD_LIBRARY_PATH and vendored copies."
        return Result(Status.WARNING, f"two copies are loaded: {'; '.join(doubled)}. {fix}")
    return Result(Status.PASSED, "the imports load no ROCm runtime library twice")


def nothing_shadowed(expected: Expected) -> Result:
    """Check that nothing in the working directory hides an installed package.

    A protected package must not be hidden at all, and no package by an empty namespace package.
    """
    here = os.getcwd()
    names = [entry.removesuffix(".py") for entry in sorted(os.listdir(here))]
    protected = [dist for dist in installed().values() if expected.protects(dist)]
    problems = []
    for name in names:
        if not name.isidentifier() or name in sys.modules:
            continue
        real = _origin(name)
        if not real:
            continue
        seen = _origin_from(here, name)
        if seen is None:
            namespace = f"the empty namespace package {here}/{name}"
            problems.append(f"`import {name}` gives {namespace}, not {real}")
        elif seen != real and any(_provides(dist, name, real, expected) for dist in protected):
            problems.append(f"`import {name}` gives {seen}, not the protected {real}")
    if problems:
        fix = "Rename it, or start in another working directory."
        return Result(Status.FAILED, f"{first_few(problems, separator='; ')}. {fix}")
    return Result(Status.PASSED, f"nothing in {here} hides an installed package")


def _provides(dist: Dist, module: str, origin: str, expected: Expected) -> bool:
    """Say whether a top-level module is one that the distribution means to provide.

    A checkout also holds its tests, examples and setup.py, which a project may hide with its own
    of the same name.
    """
    if origin not in dist.files() or module in expected.rules.get("stray_modules", ()):
        return False
    declared = (dist.source.read_text("top_level.txt") or "").split()
    if dist.checkout and declared:
        return module in declared
    return True


def _origin(name: str) -> str | None:
    """Return the file that `import name` would run. A namespace package has none."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        return None
    return spec.origin


def _origin_from(folder: str, name: str) -> str | None:
    """Return the `_origin` for a Python that was started in this folder."""
    sys.path.insert(0, folder)
    origin = _origin(name)
    del sys.path[0]
    return origin
