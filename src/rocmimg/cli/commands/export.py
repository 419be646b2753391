"""`rocmimg export`."""

from __future__ import annotations

from pathlib import Path

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import TerminalProgress, as_yaml, say, show_json, show_yaml


@click.command()
@click.option(
    "--format", "kind", required=True, type=click.Choice(["sif", "squashfs", "kubernetes"])
)
@click.option(
    "-o", "--output", type=flags.FILE, help="The file to write. A Job is printed without it."
)
@click.option(
    "--gpus",
    "gpu_count",
    type=click.IntRange(0),
    metavar="N",
    help="How many GPUs to ask for. By default 1, or the smoke command's.",
)
@flags.together(flags.starting, flags.as_json)
def export(
    target: str,
    command: tuple[str, ...],
    smoke: bool,
    arch: str | None,
    registry: str | None,
    engine: str | None,
    kind: str,
    output: Path | None,
    gpu_count: int | None,
    as_json: bool,
) -> None:
    """Write an Apptainer SIF, an enroot squashfs or a Kubernetes Job."""
    import shlex

    from rocmimg.engine import find_engine
    from rocmimg.launch.export import ExportFormat
    from rocmimg.launch.starting import Wanted, export_file, export_job
    from rocmimg.system import storage

    wanted = Wanted(target, command, smoke, arch, registry)
    export_format = ExportFormat(kind)
    if export_format is ExportFormat.KUBERNETES:
        job = export_job(wanted, gpu_count, TerminalProgress())
        if output is None:
            _show_job(job, as_json)
            return
        storage.write_text(output, as_yaml(job))
        start = ["kubectl", "apply", "-f", str(output)]
    elif output is None:
        raise click.UsageError(f"--format {kind} needs -o FILE")
    else:
        with TerminalProgress(verbose=True) as progress:
            chosen_engine = find_engine(engine)
            start = export_file(chosen_engine, wanted, export_format, output, gpu_count, progress)
    if as_json:
        show_json({"file": str(output), "command": start})
    else:
        say(shlex.join(start))


def _show_job(job: dict[str, object], as_json: bool) -> None:
    if as_json:
        show_json(job)
    else:
        show_yaml(job)
