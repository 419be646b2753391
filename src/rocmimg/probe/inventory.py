"""Describes the Python environment that it runs in, without importing any of its packages."""

from __future__ import annotations

import ast
import os
import platform
import sys
import sysconfig
from pathlib import Path
from typing import Any, TextIO

from . import seal
from .dists import Dist, installed
from .evidence import Rules, gather, kernel_targets
from .fingerprints import write_snapshot

ROCM_VERSION_FILES = ("/opt/rocm/.info/version", "/opt/rocm/core/.info/version")


def take_inventory(rules: Rules, fingerprints: TextIO | None) -> dict[str, Any]:
    dists, described = installed(), []
    for dist in dists.values():
        evidence = gather(dist.files(), rules)
        described.append(
            {
                "name": dist.name,
                "version": dist.version,
                "requires": dist.requires,
                "kind": dist.kind,
                "location": dist.checkout or dist.location,
                "rocm": bool(evidence.rocm),
                "cuda": bool(evidence.cuda),
                "targets": kernel_targets(dist, evidence, dists, rules),
            }
        )
        if fingerprints:
            write_snapshot(dist, dist.footprint(), rules, fingerprints)
    torch = torch_versions(dists["torch"]) if "torch" in dists else {}
    return {
        "python": sys.executable,
        "prefix": sys.prefix,
        "site_packages": sysconfig.get_path("purelib"),
        "markers": marker_environment(),
        "glibc": platform.libc_ver()[1],
        "hip": torch.get("hip"),
        "rocm": rocm_version(dists) or torch.get("rocm"),
        "distributions": sorted(described, key=lambda dist: str(dist["name"])),
        "installer_settings": seal.current_settings(),
    }


def torch_versions(torch: Dist) -> dict[str, str]:
    """The string constants of torch/version.py."""
    path = Path(torch.checkout or torch.location, "torch", "version.py")
    found = {}
    for node in ast.parse(path.read_bytes()).body if path.exists() else ():
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Constant):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and isinstance(node.value.value, str):
                found[target.id] = node.value.value
    return found


def rocm_version(dists: dict[str, Dist]) -> str | None:
    """Never HIP's version, which is another number: ROCm 10.0 has HIP 7.15."""
    if "rocm-sdk-core" in dists:
        return dists["rocm-sdk-core"].version
    return next(
        (Path(path).read_text().strip() for path in ROCM_VERSION_FILES if os.path.isfile(path)),
        None,
    )


def marker_environment() -> dict[str, str]:
    return {
        "implementation_name": sys.implementation.name,
        "implementation_version": platform.python_version(),
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_system": platform.system(),
        "python_full_version": platform.python_version(),
        "python_version": "{}.{}".format(*sys.version_info),
        "sys_platform": sys.platform,
    }
