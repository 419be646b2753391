"""`rocmimg render`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from rocmimg.cli import flags
from rocmimg.cli.shared import open_job
from rocmimg.cli.terminal import say, show_json


@click.command()
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder to write.",
)
@flags.together(flags.target, flags.arch, flags.planning, flags.skip_checks, flags.as_json)
def render(target: str, arch: str, output: Path, as_json: bool, **options: Any) -> None:
    """Write a context that plain `docker build` builds, checks included."""
    import shlex

    with open_job(target, arch, options) as job:
        rendered = job.render_to(output)
        for warning in rendered.plan.warnings:
            job.progress.warn(warning)
    if as_json:
        show_json({"context": str(output.absolute()), "command": rendered.command})
    else:
        say(shlex.join(rendered.command))
