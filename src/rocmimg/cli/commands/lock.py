"""`rocmimg lock`."""

from __future__ import annotations

from typing import Any

import click

from rocmimg.cli import flags
from rocmimg.cli.shared import open_job
from rocmimg.cli.terminal import say, show_json


@click.command()
@click.option(
    "--upgrade-package",
    "upgrade_packages",
    multiple=True,
    metavar="NAME",
    help="Move this package to its newest version, and only what that forces. Repeatable.",
)
@flags.together(flags.target, flags.arch, flags.planning, flags.as_json)
def lock(target: str, arch: str, as_json: bool, **options: Any) -> None:
    """Write the lock, the constraints and the base's facts, and show what has changed."""
    from rocmimg.cli.comparisons import show_comparison
    from rocmimg.diff.relocking import relock

    with open_job(target, arch, options) as job:
        for warning in (*job.plan.warnings, *job.locks.upgrade_notes(job.plan)):
            job.progress.warn(warning)
        written = relock(job)
    comparison = written.comparison
    if as_json:
        files = {"lock": str(written.lock), "constraints": str(written.constraints)}
        facts = str(written.lock.with_suffix(".base.json"))
        show_json({**files, "facts": facts, "diff": comparison.to_json() if comparison else None})
        return
    if comparison:
        show_comparison(comparison, aside=True)  # scripts read the two paths from the output
    say(f"{written.lock}\n{written.constraints}")
