"""`rocmimg doctor`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import STATUS_COLOURS, show_json, show_table


@click.command()
@flags.together(flags.engine, flags.as_json)
def doctor(engine: str | None, as_json: bool) -> int:
    """Examine this machine's engine, disk and GPUs."""
    from dataclasses import asdict

    from rocmimg.launch.doctor import examine_engine, examine_gpus
    from rocmimg.launch.host import Host
    from rocmimg.probe.vocabulary import Status

    host = Host()
    diagnoses = [*examine_engine(engine, host), *examine_gpus(host)]
    if as_json:
        show_json({"checks": [asdict(diagnosis) for diagnosis in diagnoses]})
    else:
        rows = []
        for diagnosis in diagnoses:
            detail = diagnosis.detail
            if diagnosis.fix:
                detail += f". {diagnosis.fix}"
            rows.append((diagnosis.id, diagnosis.status, detail))
        show_table(("check", "status", "detail"), rows, STATUS_COLOURS)
    if any(diagnosis.status is Status.FAILED for diagnosis in diagnoses):
        return 1
    return 0
