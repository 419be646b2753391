"""`rocmimg build`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import TerminalProgress, show_error, show_json


@click.command()
@click.option(
    "--skip-published", is_flag=True, help="Skip what the registry already has, without pushing."
)
@click.option("--builder", metavar="NAME", help="The buildx builder to use.")
@click.option(
    "--cache-from", multiple=True, metavar="CACHE", help="Passed to the engine. Repeatable."
)
@click.option(
    "--cache-to", multiple=True, metavar="CACHE", help="Passed to the engine. Repeatable."
)
@click.option(
    "-t", "--tag", "tags", multiple=True, metavar="NAME", help="Tag the image. Repeatable."
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    default=2,
    show_default=True,
    help="How many images at once.",
)
@flags.together(
    flags.targets,
    flags.everything,
    flags.archs,
    flags.registry,
    flags.push,
    flags.planning,
    flags.skip_checks,
)
@flags.together(flags.report_files, flags.verbose, flags.as_json)
def build(
    targets: tuple[str, ...],
    archs: tuple[str, ...],
    everything: bool,
    jobs: int,
    verbose: bool,
    as_json: bool,
    junit: Path | None,
    summary: Path | None,
    **options: Any,
) -> int:
    """Plan, build, check and tag images. TARGET is a built-in stack, a recipe file or a project folder."""
    from rocmimg.build.options import Options
    from rocmimg.cli.tables import show_outcomes
    from rocmimg.image.report_formats import write_report_files
    from rocmimg.publish import batch

    pairs = batch.expand(targets, archs, everything)
    with TerminalProgress(verbose) as progress:

        def progress_for(label: str) -> TerminalProgress:
            return progress if len(pairs) == 1 else TerminalProgress(verbose, f"{label}: ")

        outcomes = batch.build_all(pairs, Options(**options), progress_for, jobs)
    if as_json:
        show_json({"images": [outcome.to_json() for outcome in outcomes]})
    else:
        show_outcomes(outcomes)
    errors = [(outcome, outcome.error) for outcome in outcomes if outcome.error]
    for outcome, error in errors:
        show_error(error, f"{outcome.name}/{outcome.arch}: " * (len(outcomes) > 1))
    write_report_files(
        {f"{o.name} {o.arch}": report for o in outcomes if (report := o.report_for_ci)},
        junit,
        summary,
    )
    return errors[0][1].exit_code if errors else 0
