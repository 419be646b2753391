"""`rocmimg constraints`."""

from __future__ import annotations

from pathlib import Path

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.terminal import say, show_json


@click.command()
@click.option("-o", "--output", type=flags.FILE, help="Write this file.")
@flags.together(flags.python, flags.base, flags.engine, flags.keep, flags.as_json)
def constraints(
    output: Path | None,
    python: str | None,
    base: str | None,
    engine: str | None,
    keep: tuple[str, ...],
    as_json: bool,
) -> None:
    """Print pip constraints for the environment at hand, or for --base."""
    from rocmimg.engine import find_engine
    from rocmimg.guard import constraints_for
    from rocmimg.inspection.base import environment_of
    from rocmimg.system import storage
    from rocmimg.system.probe_runner import Environment, LocalEnvironment

    if python and base:
        raise click.UsageError("give --python or --base, not both")
    with TerminalProgress() as progress:
        environment: Environment
        if base:
            environment = environment_of(find_engine(engine), base, progress)
        else:
            environment = LocalEnvironment(python)
        text = constraints_for(environment, keep, progress)
    if output:
        storage.write_text(output, text)
    if as_json:
        lines = [line for line in text.splitlines() if not line.startswith("#")]
        show_json({"constraints": lines})
    elif not output:
        say(text.rstrip())
