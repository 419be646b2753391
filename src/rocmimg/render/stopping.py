"""Cuts a rendered Dockerfile off before one of our RUN instructions, for `--keep-failed`."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from rocmimg.image import labels
from rocmimg.render.template import pairs

#: A RUN as templates/parts/macros.j2 writes it: flags, and then the probe's command in exec form.
_OUR_RUN = re.compile(
    r'(?m)^RUN (?P<flags>(?:--\S+[\s\\]+)*)(?P<command>\[.*"(?:step|check)", .*\])$'
)
_BIND_MOUNT = re.compile(r"--mount=type=bind,(?:from=(\S+?),)?source=(\S+),target=(\S+)")


@dataclass(frozen=True)
class Stopped:
    """A Dockerfile whose image is the state before a RUN, and what that RUN would have started."""

    dockerfile: str
    command: list[str]


def stop_before(dockerfile: str, stage: str) -> Stopped | None:
    """Stop before the step or the checks of `stage`, or return None if there is no such stage.

    What the RUN mounts is copied in, because `run` can mount neither a stage nor a remote context.
    """
    start = re.search(rf"(?m)^FROM \S+ AS {re.escape(stage)}$", dockerfile)
    run = _OUR_RUN.search(dockerfile, start.end()) if start else None
    if run is None:
        return None
    lines = [dockerfile[: run.start()]]
    for from_stage, source, target in _BIND_MOUNT.findall(run["flags"]):
        origin = f"--from={from_stage} " if from_stage else ""
        lines.append(f"COPY {origin}{source} {target}")
    lines.append(f"LABEL {pairs({labels.FAILED_STAGE: stage})}")
    return Stopped("\n".join([*lines, ""]), json.loads(run["command"]))
