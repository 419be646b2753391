"""`rocmimg inspect`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import TerminalProgress, say, show_json, show_table


@click.command()
@click.argument("image")
@flags.together(flags.engine, flags.verbose, flags.as_json)
def inspect(image: str, engine: str | None, verbose: bool, as_json: bool) -> None:
    """Show what an image holds, and what in it would be protected."""
    from rocmimg.engine import find_engine
    from rocmimg.image import labels
    from rocmimg.inspection.base import environment_of
    from rocmimg.inspection.inventory import take_inventory

    with TerminalProgress() as progress:
        environment = environment_of(find_engine(engine), image, progress)
        inventory = take_inventory(environment, progress)
    notice = environment.image.labels.get(labels.NOTICE)
    if as_json:
        show_json(
            {"image": image, "id": environment.image.id, "notice": notice, **inventory.to_json()}
        )
        return
    say(
        f"Python {inventory.markers['python_full_version']} at {inventory.python}, glibc {inventory.glibc}"
    )
    protected = inventory.protected()
    say(f"ROCm {inventory.rocm or 'unknown'}, HIP {inventory.hip or 'none'}")
    say(f"{len(protected)} of {len(inventory.distributions)} packages are protected\n")
    shown = [dist for dist in inventory.distributions.values() if verbose or dist.name in protected]
    rows = [
        (
            dist.name,
            dist.version,
            dist.kind,
            " ".join(dist.targets or "-"),
            protected.get(dist.name, "-"),
        )
        for dist in shown
    ]
    show_table(("package", "version", "kind", "targets", "protected as"), rows)
    for item in inventory.breaks:
        say(f"Already unmet: {item}")
    if notice:
        say(notice)
