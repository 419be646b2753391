"""`rocmimg lock`."""

from __future__ import annotations

from typing import Any

import click

from rocmimg.cli import flags
from rocmimg.cli.shared import open_job
from rocmimg.cli.terminal import say, show_json


@click.command()
@flags.together(flags.target, flags.arch, flags.planning, flags.as_json)
def lock(target: str, arch: str, as_json: bool, **options: Any) -> None:
    """Write the lock and the constraints."""
    with open_job(target, arch, options) as job:
        for warning in job.resolve().plan.warnings:
            job.progress.warn(warning)
        lock_file, constraints = job.write_lock()
    if as_json:
        show_json({"lock": str(lock_file), "constraints": str(constraints)})
    else:
        say(f"{lock_file}\n{constraints}")
