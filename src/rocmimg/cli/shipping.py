"""push, pull, tags and matrix."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import TerminalProgress, say, show_json, show_table, show_yaml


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
    from rocmimg.engine import find_engine
    from rocmimg.image.names import local_name
    from rocmimg.image.reference import names_a_registry
    from rocmimg.image.registry_config import find_registry, require_registry
    from rocmimg.launch import images
    from rocmimg.launch.host import Host
    from rocmimg.publish import publishing

    stack = images.stack_name(target)
    name = local_name(stack, images.require_arch(images.wanted_arch(arch, Host()))) if stack else target
    destination = find_registry(registry) if names_a_registry(name) else require_registry(registry)
    with TerminalProgress(verbose) as progress:
        own_tags = [] if destination else [name]
        pushed = publishing.push(find_engine(engine), name, destination, progress, own_tags, not no_moving_tag)
    if as_json:
        show_json({"tags": pushed})
    else:
        say("\n".join(pushed))


@click.command()
@click.option("-t", "--tag", help="An immutable tag from `rocmimg tags`, in place of the arch's newest.")
@flags.together(flags.target, flags.host_arch, flags.registry, flags.engine, flags.as_json)
def pull(
    target: str, tag: str | None, arch: str | None, registry: str | None, engine: str | None, as_json: bool
) -> None:
    """Fetch a published image for this machine's GPUs."""
    from rocmimg.engine import find_engine
    from rocmimg.image.names import moving_name
    from rocmimg.image.reference import Reference
    from rocmimg.image.registry_config import require_registry
    from rocmimg.launch import images
    from rocmimg.launch.host import Host
    from rocmimg.registry.pulling import pull_published

    if stack := images.stack_name(target):
        reference = moving_name(
            require_registry(registry), stack, tag or images.require_arch(images.wanted_arch(arch, Host()))
        )
    else:
        reference = Reference.parse(target)
    with TerminalProgress(verbose=True) as progress:
        exact = pull_published(find_engine(engine), reference, progress)
    if as_json:
        show_json({"image": str(reference), "digest": exact.digest})
    else:
        say(f"{reference} is {exact.digest}")


@click.command()
@flags.together(flags.target, flags.archs, flags.registry, flags.as_json)
def tags(target: str, archs: tuple[str, ...], registry: str | None, as_json: bool) -> None:
    """List what is published, without pulling a layer."""
    from rocmimg.image.reference import Reference
    from rocmimg.image.registry_config import require_registry
    from rocmimg.launch.images import stack_name
    from rocmimg.policy import load_policy
    from rocmimg.registry.pulling import gigabytes, list_published

    stack, wanted = stack_name(target), list(map(load_policy().arch, archs))
    repository = Reference.parse(f"{require_registry(registry)}/{stack}" if stack else target)
    with TerminalProgress() as progress:
        published = list_published(repository, progress)
    found = [entry for entry in published if not wanted or entry["arch"] in wanted]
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


@click.command()
@click.option(
    "--format", "kind", type=click.Choice(["github", "buildkite", "bake"]), default="github", show_default=True
)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="For bake: where to render the contexts.",
)
@flags.together(flags.targets, flags.everything, flags.archs, flags.registry, flags.push, flags.planning)
def matrix(
    targets: tuple[str, ...], everything: bool, archs: tuple[str, ...], kind: str, output: Path | None, **options: Any
) -> None:
    """Print the builds as a GitHub Actions matrix, a Buildkite pipeline or a bake file. By default, every stack."""
    from rocmimg.build.job import Job
    from rocmimg.build.options import Options
    from rocmimg.publish import batch
    from rocmimg.publish import matrix as formats

    pairs, chosen = batch.expand(targets, archs, everything or not targets), Options(**options)
    if kind == "github":
        show_json(formats.github(pairs), indent=None)  # one line, for $GITHUB_OUTPUT
    elif kind == "buildkite":
        show_yaml(formats.buildkite(pairs, chosen.as_flags()))
    elif output is None:
        raise click.UsageError("--format bake needs -o DIR, to render the contexts into")
    else:
        with TerminalProgress() as progress:
            jobs = [Job(target, arch, chosen.with_registry(), progress) for target, arch in pairs]
            bake_file = formats.bake(jobs, output.absolute())
        show_json(bake_file)
