"""`rocmimg plan`."""

from __future__ import annotations

from typing import Any

import click

from rocmimg.cli import flags
from rocmimg.cli.shared import open_job
from rocmimg.cli.terminal import say, show_json, warn


@click.command()
@flags.together(flags.target, flags.arch, flags.planning, flags.verbose, flags.as_json)
def plan(target: str, arch: str, verbose: bool, as_json: bool, **options: Any) -> None:
    """Show what a build would keep, drop, override and add, and why."""
    from rocmimg.cli.tables import show_findings

    with open_job(target, arch, options) as job:
        planned = job.resolve().plan
    if as_json:
        show_json(planned.to_json())
    else:
        say(f"{planned.recipe.name} for {planned.arch} on {job.order.base_name}")
        protected = ", ".join(f"{name} {planned.versions[name]}" for name in planned.protected)
        say(f"Protected: {protected}\n")
        show_findings(planned.findings, verbose)
    for note in job.locks.notes(planned):
        warn(note)
