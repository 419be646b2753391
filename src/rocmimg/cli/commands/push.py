"""`rocmimg push`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.terminal import note, say, show_json


@click.command()
@flags.together(flags.target, flags.host_arch, flags.registry, flags.no_moving_tag)
@flags.together(flags.engine, flags.verbose, flags.as_json)
def push(
    target: str,
    arch: str | None,
    registry: str | None,
    no_moving_tag: bool,
    engine: str | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Publish a checked image. TARGET may also be an image's name."""
    from rocmimg.publish.targets import push_target

    with TerminalProgress(verbose) as progress:
        pushed = push_target(target, arch, registry, engine, progress, moving_tag=not no_moving_tag)
    if as_json:
        show_json({"tags": pushed.tags, "digest": pushed.by_digest})
        return
    say("\n".join(pushed.tags))
    if pushed.by_digest:  # on standard error, since scripts read the output as a list of tags
        note(f"its digest is {pushed.by_digest}")
