"""From the name of a stack or an image to what starts it.

That is an engine's command, a Kubernetes Job or a cluster's file.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from rocmimg.engine import Engine
from rocmimg.launch import export, images
from rocmimg.launch.devices import launch_warnings, require_gpus
from rocmimg.launch.diagnosis import Diagnosis
from rocmimg.launch.export import ExportFormat
from rocmimg.launch.host import NO_GPUS, Host
from rocmimg.launch.images import Launch
from rocmimg.launch.rdma import examine_rdma, rdma_devices
from rocmimg.launch.run import RunCommand, RunOptions, run_arguments
from rocmimg.probe.vocabulary import Status
from rocmimg.progress import Progress
from rocmimg.recipe.load import load_target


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
) -> RunCommand:
    """Find the image, and return the engine's command that starts it.

    Unless it `starts_here`, the command is for another machine: nothing is pulled, and no GPU is
    needed.
    """
    host = Host()
    host_arch = None
    if options.gpus != NO_GPUS:
        host_arch = host.arch(options.gpus)
    arch = host_arch
    if wanted.arch:
        arch = images.wanted_arch(wanted.arch, host)

    found = images.find_image(engine, wanted.target, arch, wanted.registry, progress, starts_here)
    image = found.image or images.require_published(found.name, progress)
    launch = Launch.from_labels(image.labels)
    launch.require_built_for(arch, found.name)
    launch.require_built_for(host_arch, found.name)
    command = launch.command(wanted.command, wanted.smoke)

    if starts_here:
        at_least = 0 if options.gpus in (None, NO_GPUS) else 1
        require_gpus(host, options.gpus, launch.gpu_count(wanted.smoke, at_least))
        if options.gpus is None and not host.gpus:
            progress.warn("there is no AMD GPU here, so the container gets none")
            options = replace(options, gpus=NO_GPUS)

    own_secrets = _secrets_in_recipe(wanted.target, launch.arch)
    options = replace(options, env=[*own_secrets, *options.env])
    facts = engine.read_facts()
    start = run_arguments(facts, found.name, command, launch.run, options, host)
    engine_flags = start.arguments[: start.arguments.index(found.name)]
    for warning in launch_warnings(host, facts, engine_flags):
        progress.warn(warning)
    if options.rdma and found.image and rdma_devices(host):
        for row in examine_rdma(host, engine, found.image, found.name):
            if row.status is Status.WARNING:
                progress.warn(f"{row.detail}. {row.fix} --no-rdma goes without.")
    return start


def examine_image(
    engine: Engine, target: str, registry: str | None, progress: Progress
) -> list[Diagnosis]:
    """Find a target's image as `run` would, and compare it with this machine's RDMA NICs."""
    host = Host()
    found = images.find_image(engine, target, host.arch(), registry, progress)
    assert found.image  # it is None only when pulling is not allowed
    return examine_rdma(host, engine, found.image, found.name)


def _secrets_in_recipe(target: str, arch: str | None) -> list[str]:
    """Return NAME=VALUE for each secret that the image lacks, if the target is its recipe."""
    if not arch or not Path(target).exists() or not images.stack_name(target):
        return []
    recipe = load_target(target).for_arch(arch, {"base": "unused"})
    return [f"{name}={value}" for name, value in recipe.secret_variables.items()]


def export_job(wanted: Wanted, gpus: int | None, progress: Progress) -> dict[str, object]:
    """Return a Kubernetes Job for the published image."""
    arch = _arch_to_export(wanted)
    image = images.find_for_cluster(wanted.target, arch, wanted.registry, progress)
    launch = Launch.from_labels(image.labels)
    launch.require_built_for(arch, image.name_by_digest)
    command = launch.command(wanted.command, wanted.smoke)
    gpus = _gpus_to_ask_for(launch, wanted, gpus)
    return export.kubernetes_job(image.name_by_digest, launch, command, gpus)


def export_file(
    engine: Engine,
    wanted: Wanted,
    kind: ExportFormat,
    output: Path,
    gpus: int | None,
    progress: Progress,
) -> list[str]:
    """Write the image as a SIF or a squashfs, and return the command that runs that file."""
    arch = _arch_to_export(wanted)
    found = images.find_image(engine, wanted.target, arch, wanted.registry, progress)
    assert found.image  # it is None only when pulling is not allowed
    launch = Launch.from_labels(found.image.labels)
    launch.require_built_for(arch, found.name)
    command = launch.command(wanted.command, wanted.smoke)
    progress.step(f"Converting {found.name}")
    if kind is ExportFormat.SIF:
        return export.write_sif(engine, found.image, launch, output, command)
    gpus = _gpus_to_ask_for(launch, wanted, gpus)
    return export.write_squashfs(engine, found.image, launch, output, command, gpus)


def _arch_to_export(wanted: Wanted) -> str | None:
    """Return the arch that the image must have, if any.

    An image that is named outright may be for another arch than this machine's.
    """
    if wanted.arch or images.stack_name(wanted.target):
        return images.wanted_arch(wanted.arch, Host())
    return None


def _gpus_to_ask_for(launch: Launch, wanted: Wanted, given: int | None) -> int:
    """Return the number that --gpus gave, or else the smoke command's, or else one."""
    if given is not None:
        return given
    return launch.gpu_count(wanted.smoke, otherwise=1)
