"""`rocmimg diff`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.terminal import say, show_json


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("--markdown", is_flag=True, help="Print a Markdown table, as for a pull request.")
@flags.together(flags.engine, flags.as_json)
def diff(old: str, new: str, markdown: bool, engine: str | None, as_json: bool) -> None:
    """Show what differs between two locks, local images or published images."""
    from rocmimg.cli.comparisons import as_markdown, show_comparison
    from rocmimg.diff.comparing import compare_named

    if markdown and as_json:
        raise click.UsageError("choose one of --markdown and --json")
    with TerminalProgress() as progress:
        comparison = compare_named(old, new, engine, progress)
    if as_json:
        show_json(comparison.to_json())
    elif markdown:
        say(as_markdown(comparison))
    else:
        show_comparison(comparison)
