"""`rocmimg slim`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.terminal import say, show_json, show_table

#: How many of the things that were left alone are listed without --verbose.
_FIRST_FEW = 10


@click.command()
@click.argument("image")
@click.option("-t", "--tag", required=True, metavar="NAME", help="The slim image's name.")
@click.option(
    "--compression",
    type=click.Choice(["gzip", "zstd"]),
    default="gzip",
    show_default=True,
    help="Docker before 23 cannot pull zstd.",
)
@flags.together(flags.arch, flags.engine, flags.verbose, flags.as_json)
def slim(
    image: str,
    tag: str,
    compression: str,
    arch: str,
    engine: str | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Copy an image without the GPU code of other archs. Experimental."""
    from rocmimg.engine import find_engine
    from rocmimg.image.model import readable_size
    from rocmimg.slim.images import slim_as

    with TerminalProgress(verbose) as progress:
        zstd = compression == "zstd"
        result = slim_as(find_engine(engine), image, arch, tag, progress, zstd)
    changes = result.changes
    if as_json:
        show_json({"image": tag, "id": result.image.id, **changes.model_dump()})
        return
    rows = list(changes.left_alone.items())
    if rows:
        show_table(("left alone", "why"), rows if verbose else rows[:_FIRST_FEW])
        if len(rows) > _FIRST_FEW and not verbose:
            say(f"and {len(rows) - _FIRST_FEW} more; --verbose lists them")
    removed = f"{len(changes.removed)} files ({readable_size(sum(changes.removed.values()))})"
    fat_files = [change for change in changes.rewritten.values() if change.removed_targets]
    say(f"Removed {len(changes.removed_wheels)} device wheels, and in all {removed}.")
    say(f"Rewrote {len(fat_files)} files. Each code object that they keep reads back unchanged.")
    say(f"Slimmed for {changes.arch}: {tag}")
