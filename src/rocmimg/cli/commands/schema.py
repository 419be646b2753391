"""`rocmimg schema`."""

from __future__ import annotations

import click

from rocmimg.cli.terminal import show_json


@click.command()
def schema() -> None:
    """Print the recipe's JSON Schema, for editors."""
    from rocmimg.recipe.schema import json_schema

    show_json(json_schema())
