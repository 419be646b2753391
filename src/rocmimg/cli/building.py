"""build, plan, lock and render."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import TerminalProgress, say, show_error, show_json, warn

if TYPE_CHECKING:
    from rocmimg.build.job import Job


@contextlib.contextmanager
def _job(target: str, arch: str, options: dict[str, Any], verbose: bool = False) -> Iterator[Job]:
    from rocmimg.build.job import Job
    from rocmimg.build.options import Options
    from rocmimg.recipe.load import load_target

    with TerminalProgress(verbose) as progress:
        yield Job(load_target(target), arch, Options(**options), progress)


@click.command()
@flags.together(flags.target, flags.arch, flags.planning, flags.verbose, flags.as_json)
def plan(target: str, arch: str, verbose: bool, as_json: bool, **options: Any) -> None:
    """Show what a build would keep, drop, override and add, and why."""
    from rocmimg.cli.tables import show_findings

    with _job(target, arch, options) as job:
        planned, notes = job.plan, job.notes()
    if as_json:
        show_json(planned.to_json())
    else:
        say(f"{planned.recipe.name} for {planned.arch} on {job.base_name}")
        say(f"Protected: {', '.join(f'{name} {planned.versions[name]}' for name in planned.protected)}\n")
        show_findings(planned.findings, verbose)
    for note in notes:
        warn(note)


@click.command()
@flags.together(flags.target, flags.arch, flags.planning, flags.as_json)
def lock(target: str, arch: str, as_json: bool, **options: Any) -> None:
    """Write the lock and the constraints."""
    with _job(target, arch, options) as job:
        job.warn_of_findings()
        lock_file, constraints = job.write_lock()
    if as_json:
        show_json({"lock": str(lock_file), "constraints": str(constraints)})
    else:
        say(f"{lock_file}\n{constraints}")


@click.command()
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The folder to write."
)
@flags.together(flags.target, flags.arch, flags.planning, flags.skip_checks, flags.as_json)
def render(target: str, arch: str, output: Path, as_json: bool, **options: Any) -> None:
    """Write a context that plain `docker build` builds, checks included."""
    import shlex

    with _job(target, arch, options) as job:
        job.render_to(output)
        job.warn_of_findings()
        command = job.command_for(output)
    if as_json:
        show_json({"context": str(output.absolute()), "command": command})
    else:
        say(shlex.join(command))


@click.command()
@click.option("--skip-published", is_flag=True, help="Skip what the registry already has, without pushing.")
@click.option("--builder", metavar="NAME", help="The buildx builder to use.")
@click.option("--cache-from", multiple=True, metavar="CACHE", help="Passed to the engine. Repeatable.")
@click.option("--cache-to", multiple=True, metavar="CACHE", help="Passed to the engine. Repeatable.")
@click.option("-t", "--tag", "tags", multiple=True, metavar="NAME", help="Tag the image. Repeatable.")
@click.option("-j", "--jobs", type=click.IntRange(1), default=2, show_default=True, help="How many images at once.")
@flags.together(
    flags.targets, flags.everything, flags.archs, flags.registry, flags.push, flags.planning, flags.skip_checks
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
    write_report_files({f"{o.name} {o.arch}": report for o in outcomes if (report := o.report_for_ci)}, junit, summary)
    return errors[0][1].exit_code if errors else 0
