"""`rocmimg tags`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.terminal import say, show_json, show_table


@click.command()
@flags.together(flags.target, flags.archs, flags.registry, flags.as_json)
def tags(target: str, archs: tuple[str, ...], registry: str | None, as_json: bool) -> None:
    """List what is published, without pulling a layer."""
    from rocmimg.image.model import readable_size
    from rocmimg.publish.targets import published_tags

    with TerminalProgress() as progress:
        listing = published_tags(target, archs, registry, progress)
    if as_json:
        show_json({"repository": listing.repository.name, "tags": listing.tags})
        return
    if not listing.tags:
        say(f"Nothing is published in {listing.repository.name}.")
        return
    rows = []
    for entry in listing.tags:
        created = entry["created"] or "-"
        day = created[: len("YYYY-MM-DD")]
        versions = ", ".join(f"{name} {version}" for name, version in entry["versions"].items())
        rows.append(
            (entry["tag"], entry["arch"] or "-", readable_size(entry["size"]), day, versions)
        )
    show_table(("tag", "arch", "size", "built", "versions"), rows)
