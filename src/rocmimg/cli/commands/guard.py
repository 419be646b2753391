"""`rocmimg guard`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import TerminalProgress, say, show_json, warn


@click.command()
@click.option("--undo", is_flag=True, help="Remove the seal.")
@flags.together(flags.python, flags.keep, flags.as_json)
def guard(undo: bool, python: str | None, keep: tuple[str, ...], as_json: bool) -> None:
    """Seal the Python environment at hand, so that pip and uv keep its ROCm builds."""
    from rocmimg import guard as guarding
    from rocmimg.system.probe_runner import LocalEnvironment

    environment = LocalEnvironment(python)
    result: dict[str, object]
    if undo:
        was_guarded, kept = guarding.unguard(environment)
        for path in kept:
            warn(f"a sealed file was edited since; that version is now {path}")
        result = {"changed": was_guarded, "kept": kept}
        text = "The seal is removed." if was_guarded else "There is no guard to undo."
    else:
        with TerminalProgress() as progress:
            sealed = guarding.guard(environment, keep, progress)
        result = {"changed": False}
        text = "Already guarded. To start afresh, run `rocmimg guard --undo` first."
        if sealed:
            result = {"changed": True, "protected": sealed.protected, "files": sealed.files}
            text = f"Protected: {', '.join(f'{name} {version}' for name, version in sealed.protected.items())}"
    if as_json:
        show_json(result)
    else:
        say(text)
