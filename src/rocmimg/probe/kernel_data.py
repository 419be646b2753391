"""Finds the archs for which ROCm's math libraries have their kernels' data files."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Iterable

from .evidence import ProbeRules

#: A target in a file's name: gfx942, a family such as gfx11xx, or one such as gfx9-4-generic.
TARGET_IN_NAME = re.compile(r"gfx[\d-]+generic|gfx[0-9a-f]+x*")


def targets_by_folder(rule: ProbeRules, rules: ProbeRules) -> dict[str, list[str]]:
    """Return each data folder of one library that names any target, with those targets."""
    folders = set()
    for root in _roots(rules):
        for pattern in rule["folders"]:
            folders.update(glob.glob(os.path.join(root, pattern)))
    if chosen := os.environ.get(rule["variable"] or ""):
        folders = {chosen}
    found = {}
    for folder in sorted(set(map(os.path.realpath, folders))):
        try:
            names = " ".join(os.listdir(folder)).lower()
        except OSError:
            continue
        if targets := sorted(set(TARGET_IN_NAME.findall(names))):
            found[folder] = targets
    return found


def _roots(rules: ProbeRules) -> list[str]:
    """Return the patterns of the folders that may hold a ROCm."""
    roots = []
    for pattern in rules["rocm_roots"]:
        if os.path.isabs(pattern):
            roots.append(pattern)
        else:
            roots += [os.path.join(glob.escape(entry), pattern) for entry in sys.path if entry]
    if rocm_path := os.environ.get("ROCM_PATH"):
        roots.append(glob.escape(rocm_path))
    return roots


def targets_by_library(rules: ProbeRules) -> dict[str, list[str]]:
    """Return all the targets of each library that has any."""
    found = {}
    for library, rule in rules["kernel_data"].items():
        targets = set()
        for in_folder in targets_by_folder(rule, rules).values():
            targets.update(in_folder)
        if targets:
            found[library] = sorted(targets)
    return found


def serves(targets: Iterable[str], arch: str, rules: ProbeRules) -> bool:
    """Say whether data for any of these targets may be for `arch`."""
    for target in targets:
        # MIOpen puts the number of compute units after the arch, as in gfx942130.
        if target.startswith(arch):
            return True
        if target.endswith("x") and arch.startswith(target.rstrip("x")):
            return True
        if target.endswith("generic") and arch in rules["generic_targets"].get(target, [arch]):
            return True
    return False
