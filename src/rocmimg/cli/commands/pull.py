"""`rocmimg pull`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.terminal import say, show_json


@click.command()
@click.option(
    "-t", "--tag", help="An immutable tag from `rocmimg tags`, in place of the arch's newest."
)
@flags.together(flags.target, flags.host_arch, flags.published_slim, flags.registry)
@flags.together(flags.engine, flags.as_json)
def pull(
    target: str,
    tag: str | None,
    arch: str | None,
    slim: bool | None,
    registry: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Fetch a published image for this machine's GPUs."""
    from rocmimg.engine import find_engine
    from rocmimg.publish.targets import name_to_pull
    from rocmimg.registry.pulling import pull_published

    reference = name_to_pull(target, tag, arch, registry, slim)
    with TerminalProgress(verbose=True) as progress:
        exact = pull_published(find_engine(engine), reference, progress)
    if as_json:
        show_json({"image": str(reference), "digest": exact.digest})
    else:
        say(f"{reference} is {exact.digest}")
