"""Checks that the project's direct requirements and the base's kernel packages import."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from ..dists import Dist, installed
from ..vocabulary import Status
from . import memory
from .binaries import why_cuda_only
from .imports import FRAME_LINE, cause_of, import_each
from .interpreters import packages_of
from .model import Expected, Result, first_few
from .process import ERROR_LINE, TRACEBACK_LINES, ChildExit, run_python

#: Lists the modules that the untouched base could import.
BASE_IMPORTS = "base-imports.json"
FIX = "Add or pin what it lacks; if the import needs a GPU, list it in `gpu-imports`."
#: Imports all that it can of the named modules. One process loads torch once, and not for each.
IMPORT_ALL_SCRIPT = """
import gc, importlib, json, os, sys
gc.set_threshold(100_000)
names, answer_file = sys.argv[1:-1], sys.argv[-1]
del sys.argv[1:]
imported = []
for name in names:
    try:
        importlib.import_module(name)
    except BaseException:
        continue  # it is tried again alone, which gives the cause
    imported.append(name)
# Lazy modules import more when they are asked for an attribute.
loaded = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
paths = {name: fields.get("__file__") for name, fields in loaded.items()}
paths = {name: path for name, path in paths.items() if isinstance(path, str)}
with open("/proc/self/maps") as maps, open(answer_file, "w") as answer:
    libraries = {line.split(None, 5)[-1].strip() for line in maps if ".so" in line}
    modules = [name for name in paths if name.isidentifier() and name != "__main__"]
    json.dump([imported, [*paths.values(), *libraries], modules], answer)
os._exit(0)
"""


def note_what_imports(expected: Expected, folder: Path) -> None:
    """In the untouched base, write down which of the dependencies import."""
    modules = list(_modules_to_import(expected))
    failures = _failed_imports(modules, expected)
    imported = [module for module in modules if module not in failures]
    (folder / BASE_IMPORTS).write_text(json.dumps(imported), "utf-8")


def each_imports(expected: Expected) -> list[Result]:
    """Import the main module of each dependency, and judge each that fails."""
    providers = _modules_to_import(expected)
    if not providers:
        return []
    failures = _failed_imports(list(providers), expected)
    worked_in_base = _imports_of_the_base(expected)
    problems: dict[Status, list[str]] = {Status.FAILED: [], Status.WARNING: []}
    need_a_gpu = []
    printed = []
    for module, attempt in failures.items():
        if attempt.lacks_a_gpu(expected.rules):
            need_a_gpu.append(module)
            continue
        status, problem = _judge(providers[module], attempt, module in worked_in_base, expected)
        problems[status].append(problem)
        printed += [f"import {module}", *attempt.output[-TRACEBACK_LINES:]]

    for status, found in problems.items():
        if found:
            detail = f"{first_few(dict.fromkeys(found), separator='; ')}. {FIX}"
            return [Result(status, detail, traceback="\n".join(printed))]
    if need_a_gpu:
        detail = f"{first_few(need_a_gpu)} cannot be imported without a GPU; the others import"
        return [Result(Status.NOT_CHECKED, detail)]
    return [Result(Status.PASSED, first_few(providers, limit=12))]


def _modules_to_import(expected: Expected) -> dict[str, Dist]:
    """Return the dependencies' modules, without those that the recipe says need a GPU."""
    dists = installed()
    left_out = {re.split("[.:]", name)[0] for name in expected.gpu_imports}
    left_out.update(expected.rules["stray_modules"])
    providers = {}
    for name in expected.dependencies:
        if name not in dists:
            continue
        for module in _main_modules(dists[name]):
            if module not in left_out:
                providers[module] = dists[name]
    return providers


def _main_modules(dist: Dist) -> list[str]:
    """Return the module that has the distribution's name, or else its public packages."""
    own_name = dist.name.replace("-", "_")
    packages = [name for name in packages_of(dist) if name.isidentifier()]
    if namesakes := [name for name in packages if name.lower() == own_name]:
        return namesakes
    if os.path.join(dist.location, f"{own_name}.py") in dist.recorded():
        return [own_name]
    return [name for name in packages if not name.startswith("_")]


def _failed_imports(modules: list[str], expected: Expected) -> dict[str, ChildExit]:
    """Import the modules together, and then alone each one that did not work so."""
    imported = memory.recall(expected, "imports")
    if imported is None:
        imported = []
        together = run_python(["-c", IMPORT_ALL_SCRIPT, *modules], expected.import_timeout)
        if together.answer is not None:
            imported, paths, top_level = together.answer
            memory.remember(expected, "imports", imported, paths, top_level)
    if expected.for_later:  # the stage after the project tries the rest, and reports
        return {}
    rest = [module for module in modules if module not in imported]
    attempts = import_each(rest, expected.import_timeout)
    return {module: attempt for module, attempt in attempts.items() if attempt.answer is None}


def _imports_of_the_base(expected: Expected) -> list[str]:
    file = Path(expected.from_earlier or "", BASE_IMPORTS)
    if not expected.from_earlier or not file.exists():
        return []
    return list(json.loads(file.read_text("utf-8")))


def _judge(
    dist: Dist, attempt: ChildExit, worked_in_base: bool, expected: Expected
) -> tuple[Status, str]:
    """Say whether a failed import fails the check or only warns, and describe it."""
    cause = cause_of(attempt)
    if attempt.timed_out:
        cause += ", and `import-timeout` raises that"
    if worked_in_base:
        problem = f"the base could import {dist.name}, and the image cannot: {cause}"
        return Status.FAILED, problem + _what_changed(attempt, expected)
    problem = f"{dist} does not import: {cause}"
    if expected.protects(dist) and not expected.is_added(dist):
        # With no sign of a wrong build, it may only lack a GPU, and say so in words of its own.
        reason = why_cuda_only(dist, expected.rules)
        if reason and expected.is_needed(dist) and dist.name not in expected.allow_cuda:
            return Status.FAILED, f"{problem}; the base has a CUDA build of it ({reason})"
        return Status.WARNING, f"{problem}, as in the base"
    if dist.name in expected.essential:
        return Status.FAILED, problem
    return Status.WARNING, problem


def _what_changed(attempt: ChildExit, expected: Expected) -> str:
    """Name the changed packages that the traceback points to, or else all of them."""
    before = expected.base or {}
    changed = [
        other
        for other in installed().values()
        if before.get(other.name, other.version) != other.version
    ]
    suspects = [other for other in changed if _is_mentioned(other, attempt)] or changed
    if not suspects:
        return ""
    moves = first_few(
        f"{other.name} from {before[other.name]} to {other.version}" for other in suspects
    )
    pins = [f"{other.name}=={before[other.name]}" for other in suspects[:5]]
    return f". The build changed {moves}; add = {json.dumps(pins)} keeps the base's"


def _is_mentioned(dist: Dist, attempt: ChildExit) -> bool:
    files = dist.files()
    names = set(_main_modules(dist))
    for line in attempt.output:
        frame = FRAME_LINE.match(line)
        if frame and frame[1] in files:
            return True
        if ERROR_LINE.match(line) and not names.isdisjoint(re.findall(r"\w+", line)):
            return True
    return False
