"""`rocmimg build`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import Prefixed, TerminalProgress
from rocmimg.cli.terminal import show_error, show_json
from rocmimg.progress import Progress

if TYPE_CHECKING:
    from rocmimg.publish.batch import Outcome


@click.command()
@click.option(
    "--skip-published", is_flag=True, help="Skip what the registry already has, without pushing."
)
@click.option(
    "--keep-failed", is_flag=True, help="Keep the state before a failure, to open a shell in."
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
    """Plan, build, check and tag images. TARGET is a built-in stack, a recipe file or a project
    folder.
    """
    from rocmimg.build.options import Options
    from rocmimg.cli.tables import show_outcomes
    from rocmimg.image.report_formats import write_report_files
    from rocmimg.publish import batch

    entries = batch.expand(targets, archs, everything)
    with TerminalProgress(verbose) as progress:

        def progress_for(label: str) -> Progress:
            if len(entries) == 1:
                return progress
            return Prefixed(progress, f"{label}: ")

        outcomes = batch.build_all(entries, Options(**options), progress_for, jobs)
    if as_json:
        show_json({"images": [outcome.to_json() for outcome in outcomes]})
    else:
        show_outcomes(outcomes)
    exit_code = _show_errors(outcomes)
    reports = {}
    for outcome in outcomes:
        if report := outcome.report_for_ci:
            reports[f"{outcome.name} {outcome.arch}"] = report
    write_report_files(reports, junit, summary)
    return exit_code


def _show_errors(outcomes: list[Outcome]) -> int:
    """Print the error of each build that failed, and return the first one's exit code, or 0."""
    exit_code = 0
    for outcome in outcomes:
        if not outcome.error:
            continue
        prefix = f"{outcome.name}/{outcome.arch}: " if len(outcomes) > 1 else ""
        show_error(outcome.error, prefix)
        exit_code = exit_code or outcome.error.exit_code
    return exit_code
