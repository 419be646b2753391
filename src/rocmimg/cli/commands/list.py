"""`rocmimg list`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import show_json, show_table

#: How the table words each value of a recipe's `tested` key.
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
        return
    rows = []
    for stack in stacks:
        archs = " ".join(stack["archs"])
        rows.append((stack["name"], archs, TESTED[stack["tested"]], stack["description"]))
    show_table(("stack", "archs", "tested", "description"), rows)
