"""The command that starts an image with its GPUs."""

from __future__ import annotations

import re
import resource
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rocmimg.engine import PLATFORM_FLAG, EngineFacts
from rocmimg.errors import InputError
from rocmimg.launch.devices import device_flags
from rocmimg.launch.host import Host
from rocmimg.probe.cpus import cpu_quota
from rocmimg.recipe.model import Run

# Reward workers and Ray run out of the usual 1,024 descriptors.
DEFAULT_LIMITS = {"nofile": 65536}
ALWAYS_FORWARDED = ("HF_TOKEN",)
SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|(^|_)KEY($|_)", re.IGNORECASE)
CAP_SYS_RESOURCE = 24


@dataclass(frozen=True)
class RunOptions:
    #: "none", "all" or indexes. None is all that the masks leave.
    gpus: str | None = None
    env: Sequence[str] = ()
    volumes: Sequence[str] = ()
    network: str | None = None
    privileged: bool = False
    terminal: bool = False


def run_arguments(
    engine: EngineFacts,
    image: str,
    command: Sequence[str],
    run: Run,
    options: RunOptions,
    host: Host,
) -> tuple[list[str], dict[str, str]]:
    """The arguments after the engine's name, and the secrets to put in its environment."""
    flags = ["run", "--rm", "--interactive", *["--tty"] * options.terminal, PLATFORM_FLAG]
    flags += [] if options.gpus == "none" else device_flags(host, engine, options.gpus)
    # A size means nothing beside --ipc=host.
    flags += (
        [f"--shm-size={_shared_memory(run.shm_size, host)}"] if run.shm_size else ["--ipc=host"]
    )
    for name, wanted in (DEFAULT_LIMITS | run.ulimits).items():
        value = _allowed_limit(name, wanted, engine, host)
        flags.append(f"--ulimit={name}={value}:{value}")
    flags += [f"--network={network}"] if (network := options.network or run.network) else []
    flags += ["--cap-add=SYS_PTRACE", "--security-opt=seccomp=unconfined"] * run.ptrace
    flags += ["--privileged"] * options.privileged
    if options.privileged:
        _require_every_gpu(host, options.gpus)

    values: dict[str, str] = {}
    if quota := cpu_quota(
        host.root
    ):  # a daemon's containers are outside the caller's control group
        if engine.limits_cpus:
            flags.append(f"--cpus={quota}")
        values = {"MAX_JOBS": str(quota), "PYTEST_XDIST_AUTO_NUM_WORKERS": str(quota)}
    given = [entry.partition("=") for entry in options.env]
    values |= run.env | {name: value for name, equals, value in given if equals}
    hidden = {name: value for name, value in values.items() if SECRET_NAME.search(name)}
    by_name = [
        *hidden,
        *(name for name, equals, _ in given if not equals),
        *forwarded(run, host.env),
    ]
    flags += [f"--env={name}={value}" for name, value in values.items() if name not in by_name]
    flags += [f"--env={name}" for name in dict.fromkeys(by_name)]
    return [*flags, *(f"--volume={volume}" for volume in options.volumes), image, *command], hidden


def _require_every_gpu(host: Host, choice: str | None) -> None:
    """A privileged container gets every device of the machine."""
    if host.withheld:
        raise InputError(
            "--privileged would show the container GPUs of other jobs", "Leave it out."
        )
    if host.gpus and (choice == "none" or len(host.visible(choice)) < len(host.gpus)):
        hint = "Leave it out, or unset the mask."
        raise InputError("--privileged would show the container GPUs that are masked", hint)


def forwarded(run: Run, env: Mapping[str, str] | None = None) -> list[str]:
    return [
        name
        for name in dict.fromkeys([*ALWAYS_FORWARDED, *run.forward])
        if env is None or name in env
    ]


def _field(host: Host, path: str, pattern: str) -> str | None:
    match = re.search(pattern, host.path(path).read_text()) if host.path(path).is_file() else None
    return match[1] if match else None


def _shared_memory(size: str, host: Host) -> str:
    total = _field(host, "/proc/meminfo", r"MemTotal:\s+(\d+) kB")
    wanted = int(size[:-1]) * 1024 ** "kmg".index(size[-1].lower())
    return size if total is None or wanted <= int(total) else f"{total}k"


def _allowed_limit(name: str, wanted: int, engine: EngineFacts, host: Host) -> int:
    """A limit above what the engine may set makes the container fail to start."""
    ceilings = []
    if name == "nofile" and (most := _field(host, "/proc/sys/fs/nr_open", r"(\d+)")):
        ceilings.append(int(most))
    capabilities = int(_field(host, "/proc/self/status", r"CapBnd:\s+(\w+)") or "0", 16)
    may_raise = not engine.rootless and capabilities >> CAP_SYS_RESOURCE & 1
    if not may_raise and (key := getattr(resource, f"RLIMIT_{name.upper()}", None)) is not None:
        ceilings.append(resource.getrlimit(key)[1])
    return min((value for value in (wanted, *ceilings) if value >= 0), default=-1)
