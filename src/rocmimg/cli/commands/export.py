"""`rocmimg export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.terminal import as_yaml, say, show_json

if TYPE_CHECKING:
    from rocmimg.launch.formats import ExportOptions

_size = flags.together(
    click.option("--nodes", type=click.IntRange(1), default=1, metavar="N", help="How many nodes."),
    click.option(
        "--gpus",
        type=click.IntRange(0),
        metavar="N",
        help="How many GPUs to ask for on each node. By default 1, or the smoke command's.",
    ),
    click.option(
        "--cpus",
        type=click.IntRange(1),
        metavar="N",
        help="How many CPUs to ask for on each node. Without it, a batch script takes whole nodes.",
    ),
    click.option(
        "--preflight/--no-preflight",
        default=True,
        help="Check each node's GPUs and run an all-reduce before the command.",
    ),
)
_slurm = flags.together(
    click.option(
        "--runtime",
        type=click.Choice(["apptainer", "pyxis", "podman"]),
        help="Slurm: what starts the containers. By default, Apptainer.",
    ),
    click.option(
        "--launcher",
        type=click.Choice(["ray", "torchrun", "none"]),
        help="Slurm: run the command on Ray's head (the default), for each GPU, or on each node.",
    ),
    click.option(
        "--image-file",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Slurm: the image's SIF or squashfs, in the place of the published image.",
    ),
    click.option(
        "--runtime-flag",
        "runtime_flags",
        multiple=True,
        metavar="FLAG",
        help="Slurm: pass a flag to the runtime, as in --runtime-flag=--userns. Repeatable.",
    ),
)
_kubernetes = flags.together(
    click.option(
        "--gpu-resource",
        default="amd.com/gpu",
        metavar="NAME",
        help="Kubernetes: what the GPUs are called, if not amd.com/gpu.",
    ),
    click.option(
        "--rdma-resource", metavar="NAME[=COUNT]", help="Kubernetes: the RDMA devices to ask for."
    ),
    click.option(
        "--node-selector",
        "node_selectors",
        multiple=True,
        metavar="LABEL=VALUE",
        help="Kubernetes: choose nodes by this label, and not by their arch. Repeatable.",
    ),
    click.option(
        "--secret",
        default="rocmimg",
        metavar="NAME",
        help="Kubernetes: the Secret with the forwarded variables, if not `rocmimg`.",
    ),
    click.option("--pull-secret", metavar="NAME", help="Kubernetes: the registry's login."),
)


@click.command()
@click.option(
    "--format",
    "kind",
    required=True,
    type=click.Choice(["sif", "squashfs", "slurm", "kubernetes", "kuberay"]),
)
@click.option(
    "-o",
    "--output",
    type=flags.FILE,
    help="The file to write. A script or a manifest is printed without it.",
)
@flags.together(_size, flags.container, _slurm, _kubernetes, flags.starting, flags.as_json)
def export(
    target: str,
    command: tuple[str, ...],
    smoke: bool,
    arch: str | None,
    slim: bool | None,
    registry: str | None,
    engine: str | None,
    kind: str,
    output: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write an image file, a Slurm batch script, a Kubernetes Job or a RayJob."""
    import shlex

    from rocmimg.engine import find_engine
    from rocmimg.launch.exporting import export_file, export_manifest, export_script
    from rocmimg.launch.formats import ExportFormat
    from rocmimg.launch.images import Wanted
    from rocmimg.system import storage

    wanted = Wanted(target, command, smoke, arch, registry, slim)
    options = _options(settings)
    export_format = ExportFormat(kind)
    if export_format in (ExportFormat.SIF, ExportFormat.SQUASHFS):
        if output is None:
            raise click.UsageError(f"--format {kind} needs -o FILE")
        with TerminalProgress(verbose=True) as progress:
            chosen_engine = find_engine(engine)
            start = export_file(chosen_engine, wanted, export_format, output, options, progress)
    else:
        if export_format is ExportFormat.SLURM:
            with TerminalProgress() as progress:
                text = export_script(wanted, options, engine, progress)
            document = {"script": text}
            start = ["sbatch", str(output)]
        else:
            with TerminalProgress() as progress:
                document = export_manifest(wanted, export_format, options, progress)
            text = as_yaml(document)
            start = ["kubectl", "apply", "-f", str(output)]
        if output is None:
            _show(document, text, as_json)
            return
        storage.write_text(output, text)
    if as_json:
        show_json({"file": str(output), "command": start})
    else:
        say(shlex.join(start))


def _options(settings: dict[str, Any]) -> ExportOptions:
    """Sort the flags into those of Slurm, those of Kubernetes, and the rest."""
    from dataclasses import fields

    from rocmimg.launch import formats

    for name, word in (("runtime", formats.Runtime), ("launcher", formats.Launcher)):
        if settings[name]:
            settings[name] = word(settings[name])
    for name, group in (("slurm", formats.SlurmOptions), ("kubernetes", formats.KubernetesOptions)):
        settings[name] = group(**{field.name: settings.pop(field.name) for field in fields(group)})
    return formats.ExportOptions(**settings)


def _show(document: object, text: str, as_json: bool) -> None:
    if as_json:
        show_json(document)
    else:
        click.echo(text, nl=False)
