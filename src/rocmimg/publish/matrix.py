"""Spreads builds over the machines of a CI system."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rocmimg.build.job import Job
from rocmimg.build.options import Options
from rocmimg.image.model import PLATFORM
from rocmimg.progress import Progress
from rocmimg.recipe.load import Target

Pairs = Sequence[tuple[Target, str]]


def github(pairs: Pairs) -> dict[str, Any]:
    return {
        "include": [
            {
                "name": target.name,
                "target": target.argument,
                "arch": arch,
                "smoke": "smoke" in target.table,
            }
            for target, arch in pairs
        ]
    }


def buildkite(pairs: Pairs, flags: Sequence[str]) -> dict[str, Any]:
    steps = []
    for target, arch in pairs:
        command = shlex.join(["rocmimg", "build", f"--arch={arch}", *flags, "--", target.argument])
        # Buildkite expands $NAME on upload, and reads $$ as $.
        steps.append(
            {
                "label": f"{target.name} {arch}",
                "key": _key(target, arch),
                "command": command.replace("$", "$$"),
            }
        )
    return {"steps": steps}


def bake(pairs: Pairs, options: Options, folder: Path, progress: Progress) -> dict[str, Any]:
    """Renders each context into `folder`. The checks are stages, so they gate these builds too."""

    def literal(text: object) -> str:
        return str(text).replace("${", "$${").replace("%{", "%%{")

    jobs = [Job(target, arch, options.with_registry(), progress) for target, arch in pairs]
    targets = {}
    for job in jobs:
        key = _key(job.target, job.arch)
        rendered = job.render_to(folder / key)
        entry: dict[str, Any] = {
            "context": literal(folder / key),
            "tags": rendered.tags,
            "platforms": [PLATFORM],
        }
        entry["secret"] = list(map(literal, rendered.secrets))
        targets[key] = entry | ({"network": job.options.network} if job.options.network else {})
    return {"group": {"default": {"targets": list(targets)}}, "target": targets}


def _key(target: Target, arch: str) -> str:
    return re.sub(r"[^\w-]", "-", f"{target.name}-{arch}")
