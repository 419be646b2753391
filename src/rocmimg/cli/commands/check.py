"""`rocmimg check`."""

from __future__ import annotations

from pathlib import Path

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.shared import deliver_report


@click.command()
@flags.together(flags.checking, flags.python)
def check(
    arch: str | None,
    gpu: bool,
    imports: tuple[str, ...],
    skip_checks: tuple[str, ...],
    run_skipped: bool,
    import_timeout: int | None,
    python: str | None,
    as_json: bool,
    junit: Path | None,
    summary: Path | None,
) -> int:
    """Check the Python environment at hand."""
    from rocmimg.system.probe_runner import LocalEnvironment
    from rocmimg.verify import verify_environment

    environment = LocalEnvironment(python)
    with TerminalProgress() as progress:
        progress.step(f"Checking {environment.label}")
        report = verify_environment(
            environment,
            arch=arch,
            gpu=gpu,
            imports=imports,
            skip=skip_checks,
            run_skipped=run_skipped,
            import_timeout=import_timeout,
        )
    return deliver_report(environment.label, report, as_json, junit, summary)
