"""Checks the variables that an image sets, of which some keep ROCm from working."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ..dists import installed
from ..vocabulary import Status
from .model import Expected, Result, first_few

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
#: Major, minor and stepping, in decimal: 9.0.10 is gfx90a.
OVERRIDE_VALUE = re.compile(r"(\d+)\.(\d+)\.(\d+)")
#: The driver's device. Where it exists, a scheduler may have set a mask on purpose.
GPU_DEVICE = "/dev/kfd"


def none_is_harmful(expected: Expected) -> Result:
    """Fail if ROCm would find no GPU or the wrong one, and warn of other known traps."""
    if problem := _problem_with_override(expected.arch):
        return Result(Status.FAILED, f"{problem}. Remove it, or list it in the recipe's `unset`.")
    warnings = [*_baked_masks(expected), *_clashes(expected), *_closed_path_entries()]
    if warnings:
        return Result(Status.WARNING, first_few(warnings, separator="; "))
    return Result(Status.PASSED, "no variable that is known to do harm is set")


def _problem_with_override(arch: str | None) -> str | None:
    value = os.environ.get(OVERRIDE)
    if value is None:
        return None
    match = OVERRIDE_VALUE.fullmatch(value.strip())
    if match is None:
        return f"{OVERRIDE} is {value!r}, with which ROCm finds no GPU"
    major, minor, stepping = map(int, match.groups())
    pretended = f"gfx{major}{minor:x}{stepping:x}"
    if arch and pretended != arch:
        return f"{OVERRIDE}={value} makes every GPU a {pretended}, and the arch is {arch}"
    return None


def _baked_masks(expected: Expected) -> Iterator[str]:
    if not expected.is_image or os.path.exists(GPU_DEVICE):
        return
    if names := [name for name in expected.rules["gpu_masks"] if name in os.environ]:
        yield f"the image sets {', '.join(names)}, so it hides GPUs on every node: use `unset`"


def _clashes(expected: Expected) -> Iterator[str]:
    dists = installed()
    for rule in expected.rules["clashing_variables"]:
        names = [name for name in rule["names"] if name in os.environ]
        if names and rule["package"] in dists:
            yield f"the image sets {', '.join(names)}, and {rule['reason']}: use `unset`"


def _closed_path_entries() -> Iterator[str]:
    for folder in os.get_exec_path():
        try:
            os.stat(os.path.join(folder, "."))
        except PermissionError:
            effect = "so looking for a missing program raises PermissionError"
            yield f"PATH has {folder}, which this user cannot enter, {effect}"
        except OSError:  # an entry that does not exist does no harm
            continue
