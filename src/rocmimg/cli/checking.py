"""verify, check, guard and constraints."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import TerminalProgress, say, show_json, warn

if TYPE_CHECKING:
    from rocmimg.image.report import Report

_checking = flags.together(
    click.option(
        "--arch", metavar="ARCH", help="gfx942, or a product such as MI300X. By default, what it was built for."
    ),
    click.option("--gpu", is_flag=True, help="Also run the checks that need a GPU."),
    click.option(
        "--import", "imports", multiple=True, metavar="MODULE[:SYMBOL]", help="This must import too. Repeatable."
    ),
    flags.skip_checks,
    flags.report_files,
    flags.as_json,
)


def _conclude(title: str, report: Report, as_json: bool, junit: Path | None, summary: Path | None) -> int:
    from rocmimg.cli.tables import show_report
    from rocmimg.image.report_formats import write_report_files

    if as_json:
        show_json(report.to_json())
    else:
        show_report(report)
    write_report_files({title: report}, junit, summary)
    return int(bool(report.failed))


@click.command()
@click.argument("image")
@click.option("--base", metavar="IMAGE", help="Compare with this base.")
@flags.together(_checking, flags.engine)
def verify(
    image: str,
    arch: str | None,
    base: str | None,
    gpu: bool,
    imports: tuple[str, ...],
    skip_checks: tuple[str, ...],
    engine: str | None,
    as_json: bool,
    junit: Path | None,
    summary: Path | None,
) -> int:
    """Check any image, ours or not."""
    from rocmimg.engine import find_engine
    from rocmimg.verify import verify_image

    with TerminalProgress() as progress:
        report = verify_image(
            find_engine(engine),
            image,
            arch=arch,
            base=base,
            gpu=gpu,
            imports=imports,
            skip=skip_checks,
            progress=progress,
        )
    return _conclude(image, report, as_json, junit, summary)


@click.command()
@flags.together(_checking, flags.python)
def check(
    arch: str | None,
    gpu: bool,
    imports: tuple[str, ...],
    skip_checks: tuple[str, ...],
    python: str | None,
    as_json: bool,
    junit: Path | None,
    summary: Path | None,
) -> int:
    """Check the Python environment at hand."""
    from rocmimg.system.probe_runner import LocalEnvironment
    from rocmimg.verify import run_checks

    environment = LocalEnvironment(python)
    with TerminalProgress() as progress:
        progress.step(f"Checking {environment.label}")
        report = run_checks(environment, arch=arch, gpu=gpu, imports=imports, skip=skip_checks)
    return _conclude(environment.label, report, as_json, junit, summary)


@click.command()
@click.option("--undo", is_flag=True, help="Remove the seal.")
@flags.together(flags.python, flags.keep, flags.as_json)
def guard(undo: bool, python: str | None, keep: tuple[str, ...], as_json: bool) -> None:
    """Seal the Python environment at hand, so that pip and uv keep its ROCm builds."""
    from rocmimg import guard as library
    from rocmimg.system.probe_runner import LocalEnvironment

    environment = LocalEnvironment(python)
    result: dict[str, object]
    if undo:
        was_guarded, kept = library.unguard(environment)
        for path in kept:
            warn(f"a sealed file was edited since; that version is now {path}")
        result, text = (
            {"changed": was_guarded, "kept": kept},
            "The seal is removed." if was_guarded else "There is no guard to undo.",
        )
    elif library.is_guarded(environment):
        # Fingerprinting again would accept whatever has been overwritten since.
        result, text = {"changed": False}, "Already guarded. To start afresh, run `rocmimg guard --undo` first."
    else:
        with TerminalProgress() as progress:
            protected, files = library.guard(environment, keep, progress)
        result = {"changed": True, "protected": protected, "files": files}
        text = f"Protected: {', '.join(f'{name} {version}' for name, version in protected.items())}"
    if as_json:
        show_json(result)
    else:
        say(text)


@click.command()
@click.option("-o", "--output", type=flags.FILE, help="Write this file.")
@flags.together(flags.python, flags.base, flags.engine, flags.keep, flags.as_json)
def constraints(
    output: Path | None, python: str | None, base: str | None, engine: str | None, keep: tuple[str, ...], as_json: bool
) -> None:
    """Print pip constraints for the environment at hand, or for --base."""
    from rocmimg.engine import find_engine
    from rocmimg.guard import constraints_for
    from rocmimg.inspection.base import environment_of
    from rocmimg.system import storage
    from rocmimg.system.probe_runner import LocalEnvironment

    if python and base:
        raise click.UsageError("give --python or --base, not both")
    with TerminalProgress() as progress:
        environment = environment_of(find_engine(engine), base, progress) if base else LocalEnvironment(python)
        text = constraints_for(environment, keep, progress)
    if output:
        storage.write_text(output, text)
    if as_json:
        show_json({"constraints": [line for line in text.splitlines() if not line.startswith("#")]})
    elif not output:
        say(text.rstrip())
