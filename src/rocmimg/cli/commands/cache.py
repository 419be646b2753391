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
    else:
        say(f"{storage.cache_root()}: {sum(sizes.values()) / 1e6:.1f} MB")
        if sizes:
            show_table(
                ("cache", "size"), [(name, f"{size / 1e6:.1f} MB") for name, size in sizes.items()]
            )
