"""Tells ROCm builds from CUDA ones by their files. Names and version strings mislead."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .dists import Dist
from .elf import read_elf
from .vocabulary import InstallKind, Protection

Rules = Mapping[str, Any]

BINARY_NAME = re.compile(r"(\.so(\.[\w.]+)?|\.co|\.hsaco|/[^./]+)$")
DEVICE_NAME = re.compile(r"[-_](gfx\w+?)(?:\.kpack)?$")


@dataclass
class Evidence:
    rocm: list[str] = field(default_factory=list)
    cuda: list[str] = field(default_factory=list)
    #: For each host library with GPU code, its targets, or None if they cannot be read.
    bundles: dict[str, set[str] | None] = field(default_factory=dict)
    #: Targets of stand-alone GPU code; "?" stands for a target number that we do not know.
    loose: set[str] = field(default_factory=set)


def gather(paths: Iterable[str], rules: Rules) -> Evidence:
    evidence = Evidence()
    for path in sorted(paths):
        if path.endswith(".kpack") and (match := DEVICE_NAME.search(path)):
            evidence.rocm.append(path)
            evidence.loose.add(match[1])
        if not BINARY_NAME.search(path) or (elf := read_elf(path)) is None:
            continue
        # Vendored libraries are renamed, as in libcudart.3eda8113.so.13.
        stems = {re.split(r"[.-]", os.path.basename(name))[0] for name in elf.needed}
        if elf.amdgpu_machine is not None:
            evidence.loose.add(rules["machines"].get(str(elf.amdgpu_machine), "?"))
        if ".hip_fatbin" in elf.sections:
            evidence.bundles[path] = elf.targets
        if (
            elf.amdgpu_machine is not None
            or path in evidence.bundles
            or stems.intersection(rules["rocm_libraries"])
        ):
            evidence.rocm.append(path)
        if ".nv_fatbin" in elf.sections or stems.intersection(rules["cuda_libraries"]):
            evidence.cuda.append(path)
    return evidence


def kernel_targets(
    dist: Dist, evidence: Evidence, names: Iterable[str], rules: Rules
) -> list[str] | None:
    """The targets that a package's main kernels were built for, or None when that cannot be told."""
    devices = [
        m[1]
        for name in names
        if name.startswith(f"amd-{dist.name}-device-")
        if (m := DEVICE_NAME.search(name))
    ]
    if devices:
        return sorted(devices)
    pattern = rules["kernel_libraries"].get(dist.name, "*")
    found = [
        targets
        for path, targets in evidence.bundles.items()
        if fnmatch.fnmatch(os.path.basename(path), pattern)
    ]
    if not found or None in found:
        packed = [
            m[1]
            for path in evidence.rocm
            if path.endswith(".kpack")
            if (m := DEVICE_NAME.search(path))
        ]
        return sorted(set(packed)) or None
    return sorted({target for targets in found for target in targets or ()})


def covers(targets: Iterable[str] | None, arch: str, rules: Rules) -> bool | None:
    """Whether code for these targets runs on `arch`. None means that it cannot be told."""
    if targets is None:
        return None
    verdict: bool | None = False
    for target in targets:
        if target == arch or arch in rules["generic_targets"].get(target, ()):
            return True
        if target.endswith("x") and arch.startswith(target[:-1]):  # a family, such as gfx110x
            return True
        if target not in rules["generic_targets"] and not re.fullmatch(r"gfx[0-9a-f]+x?", target):
            verdict = None  # SPIR-V, or something newer than this tool
    return verdict


def protection(
    name: str, kind: InstallKind, has_rocm_code: bool, rules: Rules
) -> Protection | None:
    """Why an installed distribution is protected, if it is."""
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in rules["protected_names"]):
        return Protection.FAMILY
    if has_rocm_code:
        return Protection.ROCM_CODE
    return {InstallKind.EGG: Protection.EGG, InstallKind.EDITABLE: Protection.EDITABLE}.get(kind)
