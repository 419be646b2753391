"""Reads GPU targets out of names, and says which of them an arch may use."""

from __future__ import annotations

import functools
import re

from rocmimg.policy import load_policy

_GENERIC = r"gfx\d+(?:-\d+)?-generic"
#: MIOpen glues the number of compute units on, as in gfx942130. That is left out of the match.
_ONE_ARCH = r"gfx(?:[6-9]\d[0-9a-f]|1\d\d[0-9a-f])"
#: Such as gfx11, gfx110x, gfx11xx and gfx12-0.
_FAMILY = r"gfx\d*(?:-\d)?x*"
_TARGET = re.compile(f"{_GENERIC}|{_ONE_ARCH}|{_FAMILY}")


def targets_in(name: str) -> list[str]:
    """Return the targets that a name mentions, without their features."""
    return _TARGET.findall(name.lower())


@functools.cache
def serves(target: str, arch: str) -> bool:
    """Say whether `arch` may use a target's code. In doubt, it may."""
    if target.endswith("-generic"):
        generic = load_policy().gfx.generic.get(target)
        return generic is None or arch in generic.covers
    if re.fullmatch(_ONE_ARCH, target):
        return target == arch
    return arch.startswith(target.replace("-", "").rstrip("x"))


def is_for(name: str, arch: str) -> bool:
    """Say whether a name mentions a target that `arch` may use."""
    return any(serves(target, arch) for target in targets_in(name))


def is_for_others(name: str, arch: str) -> bool:
    """Say whether a name mentions targets, and none that `arch` may use."""
    return bool(targets_in(name)) and not is_for(name, arch)
