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

    host = Host()
    found = [*examine_engine(engine, host), *examine_gpus(host)]
    if as_json:
        show_json({"checks": [asdict(entry) for entry in found]})
    else:
        rows = [
            (entry.id, entry.status, f"{entry.detail}. {entry.fix}" if entry.fix else entry.detail)
            for entry in found
        ]
        show_table(("check", "status", "detail"), rows, STATUS_COLOURS)
    return int(any(entry.status == "failed" for entry in found))
