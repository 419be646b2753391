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
from ..vocabulary import Status
from .catalogue import HIP_RUNTIME
from .model import Expected, Result, some
from .process import Outcome, run_python

SECONDS_EACH = 300
IMPORT = """
import functools, gc, importlib, json, os, sys
gc.set_threshold(100_000)  # importing makes many objects and almost no garbage
name, _, attribute = sys.argv[1].partition(":")
module = importlib.import_module(name)
if getattr(module, "__file__", None) is None and hasattr(module, "__path__"):
    sys.exit(f"{name} resolved to an empty namespace package at {list(module.__path__)[0]}")
functools.reduce(getattr, filter(None, attribute.split(".")), module)
with open("/proc/self/maps") as maps, open(sys.argv[2], "w") as answer:
    json.dump(sorted({line.split(None, 5)[-1].strip() for line in maps if ".so" in line}), answer)
os._exit(0)
"""


def _import_each(names: list[str]) -> dict[str, Outcome]:
    with ThreadPoolExecutor(min(2 * usable_cpus(), 8)) as pool:
        outcomes = pool.map(lambda name: run_python(["-c", IMPORT, name], SECONDS_EACH), names)
        return dict(zip(names, outcomes, strict=True))


def _judge(outcomes: dict[str, Outcome], fix: str) -> Result:
    problems = [
        f"{name}: {_cause(outcome)}" for name, outcome in outcomes.items() if outcome.answer is None
    ]
    return (
        Result(Status.FAILED, f"{'; '.join(problems)}. {fix}")
        if problems
        else Result(Status.PASSED, some(outcomes, 12))
    )


def _cause(outcome: Outcome) -> str:
    errors = [line for line in outcome.output if re.match(r"[\w.]+(Error|Exception)\b", line)]
    if not errors:
        return " ".join([*outcome.output[-1:], f"({outcome.trouble})"])
    # Lazy importers wrap the real error, which is then the first of the chain.
    first = outcome.output.index(errors[0])
    frames = [m[1] for line in outcome.output[:first] if (m := re.match(r'\s+File "(/.+?)"', line))]
    owners = [dist for dist in installed().values() if frames and frames[-1] in dist.files()]
    return errors[0][:400] + (f" (raised in {owners[0]})" if owners else "")


def modules_import(expected: Expected) -> list[Result]:
    outcomes = _import_each(expected.imports or ["torch"])
    fix = (
        "Add or pin the package in the recipe; if the import needs a GPU, move it to `gpu-imports`."
    )
    return [_judge(outcomes, fix), _one_hip_runtime(outcomes, expected)._replace(id=HIP_RUNTIME)]


def _one_hip_runtime(outcomes: dict[str, Outcome], expected: Expected) -> Result:
    if HIP_RUNTIME in expected.skip:
        return Result(Status.NOT_CHECKED, f"skipped by --skip-check {HIP_RUNTIME}")
    if all(outcome.answer is None for outcome in outcomes.values()):
        return Result(Status.NOT_CHECKED, "nothing could be imported")
    copies = defaultdict(set)
    for outcome in outcomes.values():
        for path in outcome.answer or ():
            stem = re.split(r"[.-]", os.path.basename(path))[0]
            if stem in expected.rules["runtime_libraries"]:
                copies[stem].add(os.path.realpath(path))
    if doubled := [" and ".join(sorted(paths)) for paths in copies.values() if len(paths) > 1]:
        return Result(
            Status.WARNING,
            f"two copies are loaded: {'; '.join(doubled)}. Check LD_LIBRARY_PATH and vendored copies.",
        )
    return Result(Status.PASSED, "the imports load no ROCm runtime library twice")


def gpu_modules_import(expected: Expected) -> list[Result]:
    if not expected.gpu_imports:
        return []
    return [_judge(_import_each(expected.gpu_imports), "Add or pin the package in the recipe.")]


def nothing_shadowed(expected: Expected) -> Result:
    here = os.getcwd()
    names = [entry.removesuffix(".py") for entry in sorted(os.listdir(here))]
    protected = [dist for dist in installed().values() if expected.protects(dist)]
    problems = []
    for name in names:
        if not name.isidentifier() or name in sys.modules or not (real := _origin(name)):
            continue
        sys.path.insert(0, here)
        seen = _origin(name)
        del sys.path[0]
        if seen is None:
            problems.append(
                f"`import {name}` gives the empty namespace package {here}/{name}, not {real}"
            )
        elif seen != real and any(_provides(dist, name, real, expected) for dist in protected):
            problems.append(f"`import {name}` gives {seen}, not the protected {real}")
    if problems:
        return Result(
            Status.FAILED,
            f"{some(problems, separator='; ')}. Rename it, or start in another working directory.",
        )
    return Result(Status.PASSED, f"nothing in {here} hides an installed package")


def _provides(dist: Dist, module: str, origin: str, expected: Expected) -> bool:
    """Whether a top-level module is one that the distribution means to provide.

    A checkout also holds its tests, examples and setup.py, which a project may hide with its own of the same name.
    """
    if origin not in dist.files() or module in expected.rules.get("stray_modules", ()):
        return False
    declared = (dist.source.read_text("top_level.txt") or "").split()
    return not (dist.checkout and declared) or module in declared


def _origin(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None
