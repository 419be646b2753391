"""Runs the recipe's rehearsal: as much of the real entry point as a CPU allows."""

from __future__ import annotations

import os
from pathlib import Path

from ..shared.check_model import MAX_ERROR_LENGTH, Expected, Result, does_not_apply
from ..shared.protocol import Status
from .process import ChildExit, run_program
from .verdicts import LINES_OF_A_TRACEBACK, judge, read_base_imports, read_failure

#: With this status a rehearsal says that it cannot go on without a GPU.
NEEDS_A_GPU = 77
HELPERS = Path(__file__).parents[1] / "rehearsing"
GPU_DEVICE = "/dev/kfd"
#: The kernel's lists of what is set up for IPv4 and IPv6, and the column that names the interface.
INTERFACE_COLUMNS = {"/proc/net/route": 0, "/proc/net/if_inet6": 5}


def command_succeeds(expected: Expected) -> Result:
    """Run the rehearsal, unless a GPU or a network would make it prove something else."""
    if not expected.rehearsal:
        return does_not_apply("no recipe has given a rehearsal")
    if not can_run_here():
        detail = "it needs a container with no GPU and no network, which `rocmimg verify` makes"
        return Result(Status.NOT_CHECKED, detail)
    command = ["bash", "-euo", "pipefail", "-c", expected.rehearsal]
    folders = filter(None, [os.environ.get("PYTHONPATH"), str(HELPERS)])
    variables = {"PYTHONPATH": os.pathsep.join(folders), "HF_HUB_OFFLINE": "1"}
    return _judge(run_program(command, expected.rehearsal_timeout, variables), expected)


def can_run_here() -> bool:
    """Tell whether this container has neither a GPU nor a network."""
    return not os.path.exists(GPU_DEVICE) and not _has_network()


def _has_network() -> bool:
    interfaces: set[str] = set()
    for file, column in INTERFACE_COLUMNS.items():
        if os.path.exists(file):
            interfaces.update(line.split()[column] for line in Path(file).read_text().splitlines())
    return bool(interfaces - {"Iface", "lo"})  # the first is a heading


def _judge(ended: ChildExit, expected: Expected) -> Result:
    last_line = "".join(ended.output[-1:])[:MAX_ERROR_LENGTH]
    if ended.status == 0:
        return Result(Status.PASSED, last_line or "the command succeeded")

    printed = "\n".join(ended.output[-LINES_OF_A_TRACEBACK:])
    if ended.timed_out:
        fix = "If it is only slow, raise `timeout` in the recipe's [rehearsal]."
        return Result(Status.FAILED, f"the command {ended.trouble}. {fix}", traceback=printed)
    stopped = "it stopped where a GPU is needed"
    if ended.status == NEEDS_A_GPU:
        return Result(Status.NOT_CHECKED, f"{stopped}: {last_line}", traceback=printed)

    failure = read_failure(ended, expected.rules)
    verdict = judge(None, failure, read_base_imports(expected), expected, is_needed=True)
    if verdict.status is Status.FAILED:
        fix = "`rocmimg build --keep-failed` keeps the image to try it in."
        return Result(Status.FAILED, f"{verdict.reason}. {fix}", traceback=printed)
    for_gpu = [verdict.inherited_from] if verdict.inherited_from else []
    detail = f"{stopped}: {verdict.reason}"
    return Result(verdict.status, detail, traceback=printed, for_gpu=for_gpu)
