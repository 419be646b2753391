"""`rocmimg cache`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import say, show_json, show_table


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@flags.as_json
def cache(action: str, as_json: bool) -> None:
    """Show or clear rocmimg's caches. The engine's own are cleared with its `prune` commands."""
    from rocmimg.system import storage

    if action == "clear":
        storage.clear_cache()
    sizes = storage.cache_sizes()
    if as_json:
        show_json({"folder": str(storage.cache_root()), "bytes": sizes})
        return
    say(f"{storage.cache_root()}: {_megabytes(sum(sizes.values()))}")
    if sizes:
        rows = [(name, _megabytes(size)) for name, size in sizes.items()]
        show_table(("cache", "size"), rows)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
