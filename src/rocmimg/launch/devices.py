"""The engine's flags that give a container its GPUs."""

from __future__ import annotations

import os
import re

from rocmimg.errors import InputError
from rocmimg.launch.host import HIP_MASK, ROCR_MASK, Host

KFD = "/dev/kfd"


def require_gpus(host: Host, choice: str | None = None, count: int = 1) -> None:
    found = len(host.visible(choice)) if host.gpus and host.path(KFD).exists() and choice != "none" else 0
    if found < count:
        raise InputError(
            f"{count} AMD GPU(s) are needed, and {found} can be used here", "Run `rocmimg doctor` on a GPU node."
        )


def device_flags(host: Host, engine: str, choice: str | None = None) -> list[str]:
    """A mask becomes a choice of device nodes, so the container needs no variable that Ray could trip over.

    Each node is named, never /dev/dri as a whole: a daemon is outside the job's device cgroup, and would hand over the
    GPUs of other jobs too.
    """
    if host.withheld and not host.gpus:
        raise InputError(
            "this job was given none of the machine's GPUs", "Ask the scheduler for one, or use --gpus none."
        )
    if not host.gpus:
        return [f"--device={KFD}", "--device=/dev/dri", "--group-add=video", *_masks_by_variable(host, choice)]
    chosen = host.visible(choice)
    if not chosen:
        raise InputError("the visibility variables leave no GPU", f"Check {ROCR_MASK} and {HIP_MASK}.")
    devices = [KFD, *(gpu.device for gpu in chosen)]
    # Rootless Podman cannot add a host group by number; it can only keep the user's own.
    groups = ["keep-groups"] if engine == "podman" and os.geteuid() else host.groups(devices)
    return [*(f"--device={device}" for device in devices), *(f"--group-add={group}" for group in groups)]


def _masks_by_variable(host: Host, choice: str | None) -> list[str]:
    """For a command that is printed here and run elsewhere, where the device nodes are unknown."""
    if choice not in (None, "all") and not re.fullmatch(r"\d+(,\d+)*", choice):
        raise InputError(f"--gpus {choice!r} is not a list of indexes", "Write it like 0,1.")
    scheduler = host.env.get(ROCR_MASK)
    # Ray insists on HIP's variable, whose indexes count within the scheduler's.
    within = ",".join(map(str, range(len(scheduler.split(","))))) if scheduler else None
    hip = (choice if choice != "all" else None) or host.env.get(HIP_MASK) or within
    return [f"--env={ROCR_MASK}={scheduler}"] * bool(scheduler) + [f"--env={HIP_MASK}={hip}"] * bool(hip)
