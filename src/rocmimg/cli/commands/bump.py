"""`rocmimg bump`."""

from __future__ import annotations

import click

from rocmimg.cli import flags
from rocmimg.cli.progress import TerminalProgress
from rocmimg.cli.terminal import say, show_json, show_table


@click.command()
@click.option("--check", is_flag=True, help="Only report what is newer.")
@flags.together(flags.target, flags.archs, flags.engine, flags.network, flags.as_json)
def bump(
    target: str,
    check: bool,
    archs: tuple[str, ...],
    engine: str | None,
    network: str | None,
    as_json: bool,
) -> None:
    """Move a recipe to the newest source, components and base that its [track] table follows."""
    from dataclasses import asdict

    from rocmimg.build.options import Options
    from rocmimg.bump.bumping import bump as bump_recipe
    from rocmimg.cli.comparisons import show_comparison
    from rocmimg.policy import load_policy

    wanted_archs = [load_policy().arch(arch) for arch in archs]
    options = Options(engine=engine, network=network)
    with TerminalProgress() as progress:
        result = bump_recipe(target, wanted_archs, options, progress, only_check=check)
    comparisons = [lock.comparison for lock in result.locks if lock.comparison]
    if as_json:
        moves = list(map(asdict, result.moves))
        locks = [comparison.to_json() for comparison in comparisons]
        show_json({"moves": moves, "patch": result.patch, "locks": locks})
        return
    if not result.moves:
        say(f"{target} is up to date.")
        return
    rows = []
    for move in result.moves:
        why = f" ({move.note})" if move.note else ""
        rows.append((f"{move.subject} {move.name}", move.old, move.new + why))
    show_table(("what", "was", "newest" if check else "now"), rows)
    if result.patch:
        say(f"\n{result.patch}")
    for comparison in comparisons:
        say(comparison.new)
        show_comparison(comparison)
