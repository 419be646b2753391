"""How many CPUs may really be used. A pod can show 160 under a quota of 19."""

from __future__ import annotations

import os
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    visible = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return min(visible, cpu_quota(root) or visible)


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest quota of this process's control group and its parents, in whole CPUs."""
    mount = root / "sys/fs/cgroup"
    folders = {mount, mount / "cpu"}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            relative = Path(group.lstrip("/"))
            folders.update(
                (mount / "cpu" if controllers else mount) / part
                for part in (relative, *relative.parents)
            )
    quotas = []
    for folder in folders:
        text = (
            _read(folder / "cpu.max")
            or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        fields = text.split()
        if len(fields) == 2 and fields[0].isdigit():
            quotas.append(max(1, int(fields[0]) // int(fields[1])))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
