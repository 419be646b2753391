"""`rocmimg guard`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.terminal import say, show_json, warn

if TYPE_CHECKING:
    from rocmimg.guard import Sealed, Unsealed


@click.command()
@click.option("--undo", is_flag=True, help="Remove the seal.")
@flags.together(flags.python, flags.keep, flags.as_json)
def guard(undo: bool, python: str | None, keep: tuple[str, ...], as_json: bool) -> None:
    """Seal the Python environment at hand, so that pip and uv keep its ROCm builds."""
    from rocmimg import guard as guarding
    from rocmimg.system.probe_runner import LocalEnvironment

    environment = LocalEnvironment(python)
    if undo:
        _show_unsealed(guarding.unguard(environment), as_json)
        return
    with TerminalProgress() as progress:
        sealed = guarding.guard(environment, keep, progress)
    if sealed:
        _show_sealed(sealed, as_json)
    elif as_json:
        show_json({"changed": False})
    else:
        say("Already guarded. To start afresh, run `rocmimg guard --undo` first.")


def _show_sealed(sealed: Sealed, as_json: bool) -> None:
    if as_json:
        show_json({"changed": True, "protected": sealed.protected, "files": sealed.files})
    else:
        packages = ", ".join(f"{name} {version}" for name, version in sealed.protected.items())
        say(f"Protected: {packages}")


def _show_unsealed(unsealed: Unsealed, as_json: bool) -> None:
    for path in unsealed.kept_copies:
        warn(f"a sealed file was edited since; that version is now {path}")
    if as_json:
        show_json({"changed": unsealed.was_guarded, "kept": unsealed.kept_copies})
    elif unsealed.was_guarded:
        say("The seal is removed.")
    else:
        say("There is no guard to undo.")
