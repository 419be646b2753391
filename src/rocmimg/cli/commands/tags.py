"""`rocmimg tags`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import TerminalProgress, say, show_json, show_table


@click.command()
@flags.together(flags.target, flags.archs, flags.registry, flags.as_json)
def tags(target: str, archs: tuple[str, ...], registry: str | None, as_json: bool) -> None:
    """List what is published, without pulling a layer."""
    from rocmimg.publish.targets import published_tags
    from rocmimg.registry.pulling import gigabytes

    with TerminalProgress() as progress:
        repository, found = published_tags(target, archs, registry, progress)
    if as_json:
        show_json({"repository": repository.name, "tags": found})
    elif not found:
        say(f"Nothing is published in {repository.name}.")
    else:
        rows = [
            (
                e["tag"],
                e["arch"] or "-",
                gigabytes(e["size"]),
                (e["created"] or "-")[:10],
                ", ".join(f"{name} {version}" for name, version in e["versions"].items()),
            )
            for e in found
        ]
        show_table(("tag", "arch", "size", "built", "versions"), rows)
