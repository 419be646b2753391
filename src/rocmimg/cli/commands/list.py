"""`rocmimg list`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import show_json, show_table

TESTED = {
    "untested": "not tested",
    "planned": "planned only",
    "stand-in": "built on a stand-in",
    "gpu": "built on its real base and run on a GPU",
}


@click.command("list")
@flags.as_json
def list_stacks(as_json: bool) -> None:
    """List the built-in stacks, and how far each was tested."""
    from rocmimg.recipe.builtin import describe_stacks

    stacks = describe_stacks()
    if as_json:
        show_json({"stacks": stacks})
    else:
        rows = [
            (stack["name"], " ".join(stack["archs"]), TESTED[stack["tested"]], stack["description"])
            for stack in stacks
        ]
        show_table(("stack", "archs", "tested", "description"), rows)
