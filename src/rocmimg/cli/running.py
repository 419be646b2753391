"""run, export, doctor and cache."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import STATUS_COLOURS, TerminalProgress, as_yaml, say, show_json, show_table, show_yaml, warn

_starting = flags.together(
    flags.target,
    click.argument("command", nargs=-1, metavar="[-- COMMAND...]"),
    click.option("--smoke", is_flag=True, help="Run the recipe's smoke command."),
    flags.host_arch,
    flags.registry,
    flags.engine,
)


@click.command()
@click.option("--gpus", metavar="0,1|all|none", help="Which of the visible GPUs to use. By default, all.")
@click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="Set or forward a variable. Repeatable.")
@click.option("-v", "--volume", "volumes", multiple=True, metavar="HOST:CONTAINER", help="Mount a folder. Repeatable.")
@click.option("--network", metavar="MODE", help="The container's network.")
@click.option("--privileged", is_flag=True, help="Give the container every privilege.")
@click.option("--print", "only_print", is_flag=True, help="Print the command and do not run it.")
@_starting
def run(
    target: str,
    command: tuple[str, ...],
    smoke: bool,
    arch: str | None,
    registry: str | None,
    engine: str | None,
    gpus: str | None,
    env: tuple[str, ...],
    volumes: tuple[str, ...],
    network: str | None,
    privileged: bool,
    only_print: bool,
) -> None:
    """Start a stack or an image with this machine's GPUs."""
    import shlex

    from rocmimg.engine import find_engine
    from rocmimg.launch import images
    from rocmimg.launch.devices import launch_warnings, require_gpus
    from rocmimg.launch.host import Host
    from rocmimg.launch.run import RunOptions, run_arguments

    host, chosen = Host(), find_engine(engine)
    here = None if gpus == "none" else host.arch(gpus)
    wanted = images.wanted_arch(arch, host) if arch else here
    with TerminalProgress(verbose=True) as progress:
        name, image = images.find_image(chosen, target, wanted, registry, progress, pull=not only_print)
        launch = images.Launch.from_labels(image.labels if image else images.published(name, progress).labels)
    for required in (wanted, here):
        launch.require_arch(required, name)
    words = launch.command(command, smoke)
    if not only_print:
        require_gpus(host, gpus, launch.gpu_count(smoke, int(gpus not in (None, "none"))))
        if gpus is None and not host.gpus:
            warn("there is no AMD GPU here, so the container gets none")
            gpus = "none"
    options = RunOptions(gpus, env, volumes, network, privileged, sys.stdin.isatty() and sys.stdout.isatty())
    facts = chosen.read_facts()
    arguments, hidden = run_arguments(facts, name, words, launch.run, options, host)
    for warning in launch_warnings(host, facts, arguments[: arguments.index(name)]):
        warn(warning)
    if only_print:
        say(shlex.join([chosen.name, *arguments]))
        if hidden:
            warn(f"export {', '.join(hidden)} before running this: secrets are passed by name")
        return
    # In our place, so that the terminal, signals and the exit status are the container's.
    os.execve(chosen.program, [chosen.program, *arguments], os.environ | hidden)


@click.command()
@click.option("--format", "kind", required=True, type=click.Choice(["sif", "squashfs", "kubernetes"]))
@click.option("-o", "--output", type=flags.FILE, help="The file to write. A Job is printed without it.")
@click.option(
    "--gpus",
    "count",
    type=click.IntRange(0),
    metavar="N",
    help="How many GPUs to ask for. By default 1, or the smoke command's.",
)
@flags.together(_starting, flags.as_json)
def export(
    target: str,
    command: tuple[str, ...],
    smoke: bool,
    arch: str | None,
    registry: str | None,
    engine: str | None,
    kind: str,
    output: Path | None,
    count: int | None,
    as_json: bool,
) -> None:
    """Write an Apptainer SIF, an enroot squashfs or a Kubernetes Job."""
    import shlex

    from rocmimg.engine import find_engine
    from rocmimg.launch import export as formats
    from rocmimg.launch import images
    from rocmimg.launch.host import Host
    from rocmimg.system import storage

    wanted = images.wanted_arch(arch, Host()) if arch or images.stack_name(target) else None
    if kind == "kubernetes":
        name, found = images.find_for_cluster(target, wanted, registry, TerminalProgress())
    elif output is None:
        raise click.UsageError(f"--format {kind} needs -o FILE")
    else:
        chosen = find_engine(engine)
        name, image = images.find_image(chosen, target, wanted, registry, TerminalProgress(verbose=True))
        assert image
        found = image.labels
    launch = images.Launch.from_labels(found)
    launch.require_arch(wanted, name)
    words = launch.command(command, smoke)
    gpus = launch.gpu_count(smoke, 1) if count is None else count

    if kind == "kubernetes":
        job = formats.kubernetes_job(name, launch, words, gpus)
        if output:
            storage.write_text(output, as_yaml(job))
        elif as_json:
            return show_json(job)
        else:
            return show_yaml(job)
        start = ["kubectl", "apply", "-f", str(output)]
    else:
        assert output and image
        with TerminalProgress() as progress:
            progress.step(f"Converting {name}")
            if kind == "sif":
                start = formats.write_sif(chosen, image, launch, output, words)
            else:
                start = formats.write_squashfs(chosen, image, launch, output, words, gpus)
    return show_json({"file": str(output), "command": start}) if as_json else say(shlex.join(start))


@click.command()
@flags.together(flags.engine, flags.as_json)
def doctor(engine: str | None, as_json: bool) -> int:
    """Examine this machine's engine, disk and GPUs."""
    from dataclasses import asdict

    from rocmimg.launch.doctor import examine_engine, examine_gpus
    from rocmimg.launch.host import Host

    host = Host()
    found = [*examine_engine(engine, host), *examine_gpus(host)]
    if as_json:
        show_json({"checks": [asdict(entry) for entry in found]})
    else:
        rows = [
            (entry.id, entry.status, f"{entry.detail}. {entry.fix}" if entry.fix else entry.detail) for entry in found
        ]
        show_table(("check", "status", "detail"), rows, STATUS_COLOURS)
    return int(any(entry.status == "failed" for entry in found))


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
            show_table(("cache", "size"), [(name, f"{size / 1e6:.1f} MB") for name, size in sizes.items()])
