"""Examines a machine for building and for running."""

from __future__ import annotations

import os
import resource
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rocmimg.engine import BuildRequest, EngineFacts, find_engine
from rocmimg.errors import RocmimgError
from rocmimg.launch.devices import KFD, rootless_obstacle, selinux_confines, selinux_obstacle
from rocmimg.launch.host import HIP_MASK, ROCR_MASK, Host
from rocmimg.launch.run import DEFAULT_LIMITS
from rocmimg.probe.vocabulary import Status

# A serving base with a project on top takes about 75 GB.
COMFORTABLE_BYTES = 100e9


@dataclass(frozen=True)
class Diagnosis:
    id: str
    status: str
    detail: str
    fix: str = ""


def examine_engine(name: str | None, host: Host) -> Iterator[Diagnosis]:
    stage = "engine"
    try:
        engine = find_engine(name)
        facts = engine.read_facts()
        yield Diagnosis("engine", Status.PASSED, f"{engine.name} {engine.version}")
        yield from examine_set_up(facts, host)
        stage = "buildkit"
        yield Diagnosis(
            stage,
            Status.PASSED,
            f"builds with `{' '.join(engine.build_command(BuildRequest(Path()))[:3])}`",
        )
    except RocmimgError as error:
        yield Diagnosis(stage, Status.FAILED, str(error), error.hint)


def examine_set_up(facts: EngineFacts, host: Host) -> list[Diagnosis]:
    twice = ", which also keeps each layer as it was downloaded" if facts.keeps_downloads else ""
    store = Diagnosis("store", Status.PASSED, f"{facts.store}{twice}")
    if facts.store == "vfs":
        fix = "Switch to an overlay driver: a ROCm image would take terabytes."
        store = Diagnosis(
            "store", Status.WARNING, "vfs, which copies the whole image for each layer", fix
        )
    return [store, _disk(facts), _rootless(facts, host), _selinux(facts)]


def _disk(facts: EngineFacts) -> Diagnosis:
    if facts.folder is None:
        return Diagnosis(
            "disk",
            Status.NOT_CHECKED,
            "the engine keeps its images on another machine, or out of your sight",
        )
    free = shutil.disk_usage(facts.folder).free
    detail = f"{free / 1e9:.0f} GB free in {facts.folder}"
    if free >= COMFORTABLE_BYTES:
        return Diagnosis("disk", Status.PASSED, detail)
    fix = f"A ROCm image takes 40 to 75 GB: run `{facts.name} system prune`, or move that folder."
    return Diagnosis("disk", Status.WARNING, detail, fix)


def _rootless(facts: EngineFacts, host: Host) -> Diagnosis:
    if not facts.rootless:
        return Diagnosis(
            "rootless",
            Status.PASSED,
            "the engine runs as root, so containers may have higher limits than you",
        )
    files, memory = (
        resource.getrlimit(key)[1] for key in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK)
    )
    locked = "unlimited" if memory == resource.RLIM_INFINITY else f"{memory >> 20} MiB of"
    details = [
        f"containers get at most your own limits: {files} open files and {locked} locked memory"
    ]
    fixes = []
    if 0 <= files < DEFAULT_LIMITS["nofile"] or memory != resource.RLIM_INFINITY:
        fixes.append(
            f"Raise `nofile` to {DEFAULT_LIMITS['nofile']} and `memlock` to unlimited in limits.conf."
        )
    if not facts.limits_cpus:
        details.append("their CPUs cannot be limited")
    if obstacle := rootless_obstacle(host, facts):
        details.append(obstacle[0])
        fixes.append(obstacle[1])
    return Diagnosis(
        "rootless", Status.WARNING if fixes else Status.PASSED, "; ".join(details), " ".join(fixes)
    )


def _selinux(facts: EngineFacts) -> Diagnosis:
    if not selinux_confines(facts):
        return Diagnosis("selinux", Status.PASSED, "it does not confine this engine's containers")
    if obstacle := selinux_obstacle(facts):
        return Diagnosis("selinux", Status.WARNING, *obstacle)
    return Diagnosis("selinux", Status.PASSED, "it is enforcing, and lets containers use the GPUs")


def examine_gpus(host: Host) -> Iterator[Diagnosis]:
    if not host.path(KFD).exists():
        fix = "Building needs no GPU. To run here, load the amdgpu driver, or pass /dev/kfd into this container."
        yield Diagnosis(
            "kfd", Status.FAILED if host.gpus else Status.WARNING, f"there is no {KFD}", fix
        )
        return
    yield Diagnosis("kfd", Status.PASSED, f"{KFD} is there")
    if not host.gpus:
        yield Diagnosis(
            "gpus",
            Status.FAILED,
            "the driver shows no GPU",
            "Ask the scheduler for one, or look at `dmesg | grep amdgpu`.",
        )
        return
    counts = ", ".join(
        f"{count} x {arch}" for arch, count in Counter(gpu.arch for gpu in host.gpus).items()
    )
    if host.withheld:
        counts += f"; {host.withheld} more are kept for other jobs"
    if missing := [gpu.device for gpu in host.gpus if not host.path(gpu.device).exists()]:
        yield Diagnosis(
            "gpus",
            Status.WARNING,
            f"{counts}, but there is no {missing[0]}",
            "Pass /dev/dri into this container.",
        )
    else:
        yield Diagnosis("gpus", Status.PASSED, counts)
    yield _access(host)
    yield _visibility(host)


def _access(host: Host) -> Diagnosis:
    mine = {os.getegid(), *os.getgroups()}
    statuses = [
        host.path(path).stat()
        for path in (KFD, *(gpu.device for gpu in host.gpus))
        if host.path(path).exists()
    ]
    if lacking := sorted(
        {
            s.st_gid
            for s in statuses
            if os.geteuid() and s.st_mode & 0o6 != 0o6 and s.st_gid not in mine
        }
    ):
        groups = ",".join(map(str, lacking))
        fix = f"Rootless engines and Apptainer need it: run `sudo usermod -aG {groups} $USER`, and log in again."
        return Diagnosis(
            "groups", Status.WARNING, f"you are not in the devices' group {groups}", fix
        )
    return Diagnosis("groups", Status.PASSED, "you may open the devices")


def _visibility(host: Host) -> Diagnosis:
    try:
        visible = host.visible()
    except RocmimgError as error:
        return Diagnosis("visibility", Status.FAILED, str(error), error.hint)
    detail = f"{len(visible)} of {len(host.gpus)} GPUs are visible"
    if not visible:
        return Diagnosis(
            "visibility", Status.FAILED, detail, f"Unset the empty {ROCR_MASK} or {HIP_MASK}."
        )
    if "HSA_OVERRIDE_GFX_VERSION" in host.env:
        return Diagnosis(
            "visibility",
            Status.WARNING,
            "HSA_OVERRIDE_GFX_VERSION disguises the arch",
            "Unset it, and use the arch's own image.",
        )
    if len({gpu.arch for gpu in visible}) > 1:
        return Diagnosis(
            "visibility",
            Status.WARNING,
            f"{detail}, of several archs",
            f"Narrow them with {HIP_MASK} or `run --gpus`.",
        )
    if ROCR_MASK in host.env and HIP_MASK not in host.env:
        within = ",".join(map(str, range(len(visible))))
        fix = f"`rocmimg run` sees to this. Elsewhere set {HIP_MASK}={within}; never copy one variable into the other."
        return Diagnosis(
            "visibility", Status.WARNING, f"{detail}, by {ROCR_MASK} alone, which Ray rejects", fix
        )
    return Diagnosis("visibility", Status.PASSED, detail)
