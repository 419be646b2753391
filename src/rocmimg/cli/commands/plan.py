"""`rocmimg plan`."""

from __future__ import annotations

from typing import Any

import click

from rocmimg.cli import flags
from rocmimg.cli.shared import open_job
from rocmimg.cli.terminal import show_json, warn


@click.command()
@flags.together(flags.target, flags.arch, flags.planning, flags.verbose, flags.as_json)
@click.option(
    "--fix", is_flag=True, help="If it is refused, write what cannot hurt into the recipe."
)
def plan(target: str, arch: str, verbose: bool, as_json: bool, fix: bool, **options: Any) -> None:
    """Show what a build would keep, drop, override and add, and why."""
    from rocmimg.cli.tables import show_plan

    with open_job(target, arch, options, fix=fix) as job:
        planned = job.resolve().plan
    if as_json:
        show_json(planned.to_json())
    else:
        show_plan(planned, job.order.base_name, verbose)
    for note in job.locks.notes(planned):
        warn(note)
