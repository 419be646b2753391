"""`rocmimg init`."""

from __future__ import annotations

from pathlib import Path

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import say, show_json, wrapped


@click.command()
@click.argument("path", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--extra", "extras", multiple=True, metavar="NAME", help="Install this extra too. Repeatable."
)
@click.option("--force", is_flag=True, help="Overwrite an existing recipe.")
@flags.together(flags.archs, flags.base, flags.as_json)
def init(
    path: Path,
    extras: tuple[str, ...],
    archs: tuple[str, ...],
    base: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Write a first rocmimg.toml for a project."""
    from rocmimg.project.starter import write_recipe

    file, undecided = write_recipe(path, extras, archs, base, overwrite=force)
    if as_json:
        show_json({"recipe": str(file.absolute()), "undecided": undecided})
    else:
        say(f"Wrote {file}. Read it, then see what it would do with `rocmimg plan`.")
        for note in undecided:
            say(wrapped(f"To decide: {note}"))
