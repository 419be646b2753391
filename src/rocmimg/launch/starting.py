"""From the name of a stack or an image to what starts it: an engine's command, a Kubernetes Job or a cluster's file."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocmimg.engine import Engine
from rocmimg.launch import export, images
from rocmimg.launch.devices import launch_warnings, require_gpus
from rocmimg.launch.host import Host
from rocmimg.launch.images import Launch
from rocmimg.launch.run import RunOptions, run_arguments
from rocmimg.progress import Progress


@dataclass(frozen=True)
class Wanted:
    """What the user asked to have started."""

    #: A stack, a recipe, a project folder or an image's name.
    target: str
    command: tuple[str, ...] = ()
    #: Run the recipe's smoke command in place of `command`.
    smoke: bool = False
    arch: str | None = None
    registry: str | None = None


def prepare_run(
    engine: Engine, wanted: Wanted, options: RunOptions, progress: Progress, *, starts_here: bool
) -> tuple[list[str], dict[str, str]]:
    """The engine's arguments that start the image, and the secrets to put in its environment.

    Unless it `starts_here`, the command is for another machine: nothing is pulled, and no GPU is needed.
    """
    host = Host()
    hosts_arch = None if options.gpus == "none" else host.arch(options.gpus)
    arch = images.wanted_arch(wanted.arch, host) if wanted.arch else hosts_arch
    name, image = images.find_image(
        engine, wanted.target, arch, wanted.registry, progress, pull=starts_here
    )
    launch = Launch.from_labels(image.labels if image else images.published(name, progress).labels)
    launch.require_arch(arch, name)
    launch.require_arch(hosts_arch, name)
    command = launch.command(wanted.command, wanted.smoke)
    if starts_here:
        at_least = 0 if options.gpus in (None, "none") else 1
        require_gpus(host, options.gpus, launch.gpu_count(wanted.smoke, at_least))
        if options.gpus is None and not host.gpus:
            progress.warn("there is no AMD GPU here, so the container gets none")
            options = replace(options, gpus="none")
    facts = engine.read_facts()
    arguments, secrets = run_arguments(facts, name, command, launch.run, options, host)
    for warning in launch_warnings(host, facts, arguments[: arguments.index(name)]):
        progress.warn(warning)
    return arguments, secrets


def export_job(wanted: Wanted, gpus: int | None, progress: Progress) -> dict[str, Any]:
    """A Kubernetes Job for the published image. With `gpus` of None it asks for one, or for the smoke command's."""
    arch = _arch_to_export(wanted)
    name, labels = images.find_for_cluster(wanted.target, arch, wanted.registry, progress)
    launch = Launch.from_labels(labels)
    launch.require_arch(arch, name)
    command = launch.command(wanted.command, wanted.smoke)
    return export.kubernetes_job(name, launch, command, _gpu_count(launch, wanted, gpus))


def export_file(
    engine: Engine, wanted: Wanted, kind: str, output: Path, gpus: int | None, progress: Progress
) -> list[str]:
    """Write the image as a "sif" or a "squashfs", and return the command that runs that file."""
    arch = _arch_to_export(wanted)
    name, image = images.find_image(engine, wanted.target, arch, wanted.registry, progress)
    assert image  # it is None only when pulling is not allowed
    launch = Launch.from_labels(image.labels)
    launch.require_arch(arch, name)
    command = launch.command(wanted.command, wanted.smoke)
    progress.step(f"Converting {name}")
    if kind == "sif":
        return export.write_sif(engine, image, launch, output, command)
    return export.write_squashfs(
        engine, image, launch, output, command, _gpu_count(launch, wanted, gpus)
    )


def _arch_to_export(wanted: Wanted) -> str | None:
    """An image that is named outright may be for another arch than this machine's."""
    if wanted.arch or images.stack_name(wanted.target):
        return images.wanted_arch(wanted.arch, Host())
    return None


def _gpu_count(launch: Launch, wanted: Wanted, given: int | None) -> int:
    return launch.gpu_count(wanted.smoke, 1) if given is None else given
