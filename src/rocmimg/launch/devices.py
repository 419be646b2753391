"""The engine's flags that give a container its GPUs."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rocmimg.engine import EngineFacts
from rocmimg.errors import InputError
from rocmimg.launch.host import HIP_MASK, ROCR_MASK, Host
from rocmimg.system import selinux

KFD = "/dev/kfd"


def require_gpus(host: Host, choice: str | None = None, count: int = 1) -> None:
    found = (
        len(host.visible(choice))
        if host.gpus and host.path(KFD).exists() and choice != "none"
        else 0
    )
    if found < count:
        raise InputError(
            f"{count} AMD GPU(s) are needed, and {found} can be used here",
            "Run `rocmimg doctor` on a GPU node.",
        )


def device_flags(host: Host, engine: EngineFacts, choice: str | None = None) -> list[str]:
    """A mask becomes a choice of device nodes, so the container needs no variable that Ray could trip over.

    Each node is named, never /dev/dri as a whole: a daemon is outside the job's device cgroup, and would hand over the
    GPUs of other jobs too.
    """
    if host.withheld and not host.gpus:
        raise InputError(
            "this job was given none of the machine's GPUs",
            "Ask the scheduler for one, or use --gpus none.",
        )
    if not host.gpus:
        return [
            f"--device={KFD}",
            "--device=/dev/dri",
            "--group-add=video",
            *_masks_by_variable(host, choice),
        ]
    chosen = host.visible(choice)
    if not chosen:
        raise InputError(
            "the visibility variables leave no GPU", f"Check {ROCR_MASK} and {HIP_MASK}."
        )
    devices = [KFD, *(gpu.device for gpu in chosen)]
    flags = [f"--device={device}" for device in devices]
    if not engine.rootless:
        return [*flags, *(f"--group-add={group}" for group in host.groups(devices))]
    # Without root, the host's group numbers mean nothing in a container. Podman can keep the user's own groups.
    return [*flags, "--group-add=keep-groups"] if engine.name == "podman" else flags


def rootless_obstacle(host: Host, engine: EngineFacts) -> tuple[str, str] | None:
    """Why a rootless container may be unable to open the GPUs, and the cure."""
    if not engine.rootless or (engine.name == "podman" and engine.runtime == "crun"):
        return None
    devices = [host.path(device) for device in (KFD, *(gpu.device for gpu in host.gpus))]
    if all(device.stat().st_mode & 0o006 == 0o006 for device in devices if device.exists()):
        return None
    cure = "Have an administrator run `setfacl -m u:$USER:rw /dev/kfd /dev/dri/renderD*`, unless that is done"
    if engine.name == "podman":
        return (
            f"rootless Podman keeps your groups only with crun, and uses {engine.runtime}",
            f"{cure}, or use crun.",
        )
    return "rootless Docker cannot give a container the GPUs' group", f"{cure}."


def selinux_confines(engine: EngineFacts) -> bool:
    """Whether the engine labels its containers, and SELinux enforces those labels."""
    return engine.selinux and selinux.is_enforcing()


def selinux_obstacle(engine: EngineFacts) -> tuple[str, str] | None:
    """Why a container that SELinux confines cannot open the GPUs, and the cure."""
    if not selinux_confines(engine) or selinux.containers_may_use_devices():
        return None
    return (
        "SELinux keeps confined containers from the GPUs",
        "Run `sudo setsebool -P container_use_devices on`.",
    )


def launch_warnings(host: Host, engine: EngineFacts, flags: Sequence[str]) -> list[str]:
    """What the user should hear before a container is started with these flags."""
    has_gpus = f"--device={KFD}" in flags
    obstacles = [rootless_obstacle(host, engine)] if has_gpus else []
    if selinux_confines(engine) and "--privileged" not in flags:
        if "--ipc=host" in flags:
            reason = (
                f"with --ipc=host, {engine.name} runs the container without SELinux confinement"
            )
            obstacles.append((reason, "To keep it, set `shm-size` in the recipe's [run] table."))
        elif has_gpus:
            obstacles.append(selinux_obstacle(engine))
    return [f"{reason}. {cure}" for reason, cure in filter(None, obstacles)]


def _masks_by_variable(host: Host, choice: str | None) -> list[str]:
    """For a command that is printed here and run elsewhere, where the device nodes are unknown."""
    if choice not in (None, "all") and not re.fullmatch(r"\d+(,\d+)*", choice):
        raise InputError(f"--gpus {choice!r} is not a list of indexes", "Write it like 0,1.")
    scheduler = host.env.get(ROCR_MASK)
    # Ray insists on HIP's variable, whose indexes count within the scheduler's.
    within = ",".join(map(str, range(len(scheduler.split(","))))) if scheduler else None
    hip = (choice if choice != "all" else None) or host.env.get(HIP_MASK) or within
    return [f"--env={ROCR_MASK}={scheduler}"] * bool(scheduler) + [
        f"--env={HIP_MASK}={hip}"
    ] * bool(hip)
