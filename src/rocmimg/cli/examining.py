"""list, inspect, prune, init and schema."""

from __future__ import annotations

from pathlib import Path

import click

from rocmimg.cli import flags
from rocmimg.cli.terminal import TerminalProgress, printable, say, show_json, show_table

TESTED = {
    "untested": "not tested",
    "planned": "planned only",
    "stand-in": "built on a stand-in",
    "gpu": "built on its real base and run on a GPU",
}


@click.command("list")
@flags.as_json
def list_stacks(as_json: bool) -> None:
    """List the built-in stacks, and how far each was tested."""
    from rocmimg.system.resources import builtin_recipes
    from rocmimg.system.textfiles import read_toml

    tables = {name: read_toml(path) for name, path in builtin_recipes().items()}
    stacks = [
        {
            "name": name,
            "archs": list(table["base"]),
            "bases": table["base"],
            "tested": table["tested"],
            "description": table["description"],
        }
        for name, table in tables.items()
    ]
    if as_json:
        show_json({"stacks": stacks})
    else:
        rows = [
            (stack["name"], " ".join(stack["archs"]), TESTED[stack["tested"]], stack["description"]) for stack in stacks
        ]
        show_table(("stack", "archs", "tested", "description"), rows)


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
        show_json({"image": image, "id": environment.image.id, "notice": notice, **inventory.to_json()})
        return
    say(f"Python {inventory.markers['python_full_version']} at {inventory.python}, glibc {inventory.glibc}")
    protected = inventory.protected()
    say(f"ROCm {inventory.rocm or 'unknown'}, HIP {inventory.hip or 'none'}")
    say(f"{len(protected)} of {len(inventory.distributions)} packages are protected\n")
    shown = [dist for dist in inventory.distributions.values() if verbose or dist.name in protected]
    rows = [
        (dist.name, dist.version, dist.kind, " ".join(dist.targets or "-"), protected.get(dist.name, "-"))
        for dist in shown
    ]
    show_table(("package", "version", "kind", "targets", "protected as"), rows)
    for item in inventory.breaks:
        say(f"Already unmet: {item}")
    if notice:
        say(notice)


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", type=flags.FILE, help="Write this file.")
@flags.as_json
def prune(path: Path, output: Path | None, as_json: bool) -> None:
    """Print a project's manifest without its CUDA builds. Needs no engine."""
    from dataclasses import asdict

    from rocmimg.project.prune import prune_path
    from rocmimg.system import storage

    pruned = prune_path(path)
    if output:
        storage.write_text(output, pruned.text)
    if as_json:
        show_json(
            {"text": pruned.text, "changes": [{"place": place, **asdict(change)} for place, change in pruned.changes]}
        )
        return
    if not output:
        click.echo(pruned.text.encode(), nl=False)
    for place, change in pruned.changes:
        click.echo(printable(f"{place}: {change.action} {change.subject}: {change.reason}"), err=True)


@click.command()
@click.argument("path", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--extra", "extras", multiple=True, metavar="NAME", help="Install this extra too. Repeatable.")
@click.option("--force", is_flag=True, help="Overwrite an existing recipe.")
@flags.together(flags.archs, flags.base, flags.as_json)
def init(
    path: Path, extras: tuple[str, ...], archs: tuple[str, ...], base: str | None, force: bool, as_json: bool
) -> None:
    """Write a first rocmimg.toml for a project."""
    from rocmimg.errors import InputError
    from rocmimg.project.starter import propose_recipe
    from rocmimg.recipe.load import RECIPE_FILE
    from rocmimg.system import storage

    file = path / RECIPE_FILE
    if file.exists() and not force:
        raise InputError(f"{file} already exists", "Edit it, or pass --force to overwrite it.")
    storage.write_text(file, propose_recipe(path.resolve(), extras, archs, base))
    if as_json:
        show_json({"recipe": str(file.absolute())})
    else:
        say(f"Wrote {file}. Read it, then see what it would do with `rocmimg plan`.")


@click.command()
def schema() -> None:
    """Print the recipe's JSON Schema, for editors."""
    from rocmimg.recipe.schema import json_schema

    show_json(json_schema())
