"""Proposes a first recipe for a project, from its manifest alone."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rocmimg.errors import InputError
from rocmimg.image.reference import Reference
from rocmimg.policy import load_policy
from rocmimg.project import requirements_file
from rocmimg.project.manifest import Manifest, require_extras
from rocmimg.project.rules import name_of
from rocmimg.recipe.load import RECIPE_FILE, project_name
from rocmimg.system import storage
from rocmimg.system.resources import CONSTRAINTS, TEMPLATES
from rocmimg.system.textfiles import read_text, read_toml


def write_recipe(
    folder: Path, extras: Sequence[str], archs: Sequence[str], base: str | None, *, overwrite: bool
) -> Path:
    """Write a first recipe into a project, and return its path."""
    file = folder / RECIPE_FILE
    if file.exists() and not overwrite:
        raise InputError(f"{file} already exists", "Edit it, or pass --force to overwrite it.")
    storage.write_text(file, propose_recipe(folder.resolve(), extras, archs, base))
    return file


def propose_recipe(
    folder: Path, extras: Sequence[str] = (), archs: Sequence[str] = (), base: str | None = None
) -> str:
    manifest, policy = Manifest(folder, folder), load_policy()
    if not manifest.installable and not (folder / "requirements.txt").is_file():
        raise InputError(
            f"{folder} has no [project] table, setup.py or requirements.txt",
            "Run this in a Python project.",
        )
    chosen: list[str] = [canonicalize_name(extra) for extra in extras]
    needs = {name_of(requirement) for requirement in _requirements(manifest, chosen)}
    catalogue = read_toml(CONSTRAINTS / "bases.toml")["base"]
    entry = next(
        (entry for entry in catalogue if needs.intersection(entry["needs"])), catalogue[-1]
    )

    wanted = list(dict.fromkeys(map(policy.arch, archs))) or list(entry["images"])
    if base:
        Reference.parse(base)
    elif unknown := [arch for arch in wanted if arch not in entry["images"]]:
        raise InputError(f"the catalogue has no base for {unknown[0]}", "Pass --base IMAGE.")
    # What a user's own base holds is not known here; `plan` will say.
    lacking = (
        set()
        if base
        else {name for name in needs if policy.base_only(name)}
        - {*entry["has"], *policy.triton_names}
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.get_template("rocmimg.toml.j2").render(
        name=project_name(folder),
        extras=chosen,
        other_extras=[
            extra
            for extra in manifest.extras
            if extra not in chosen and re.fullmatch(r"[\w-]+", extra)
        ],
        today=datetime.datetime.now(datetime.timezone.utc).date(),
        imports=_own_module(manifest) or ["torch"],
        triton_flash_attn="flash-attn" in (needs if base else lacking),
        drop=sorted(lacking - {"flash-attn"}),
        why="The base that was asked for" if base else entry["why"],
        images={arch: base or entry["images"][arch] for arch in wanted},
    )


def _requirements(manifest: Manifest, extras: list[str]) -> Iterator[Requirement]:
    files = manifest.files_for(None)
    if not manifest.is_static:
        files += filter(Path.is_file, [manifest.folder / "requirements.txt"])
        # Only a guess at the base, so a name in quotes is enough, and setup.py need not be run.
        setup = manifest.folder / "setup.py"
        listed = (
            re.search(r"install_requires\s*=\s*\[(.*?)\]\s*[,\n)]", read_text(setup), re.DOTALL)
            if setup.is_file()
            else None
        )
        yield from map(
            Requirement, re.findall(r"""["']([A-Za-z]\w*(?:-\w+)*)""", listed[1]) if listed else ()
        )
    pending = manifest.requirements("project", "dependencies")
    seen: set[str] = set()
    pending += (
        [Requirement(f"{manifest.name}[{','.join(extras)}]")]
        if manifest.is_static and manifest.name
        else []
    )
    for requirement in pending:
        yield requirement
        for extra in (
            set(map(canonicalize_name, requirement.extras)) - seen
            if name_of(requirement) == manifest.name
            else ()
        ):
            require_extras(name_of(requirement), [extra], manifest.extras)
            seen.add(extra)
            pending += manifest.requirements(*manifest.extras[extra])
            files += manifest.files_for(extra)
    for file in files:
        for _, lines, constraining in requirements_file.walk(file, manifest.root):
            yield from (line.requirement for line in lines if line.requirement and not constraining)


def _own_module(manifest: Manifest) -> list[str]:
    module = (manifest.name or manifest.folder.name).replace("-", "_")
    places = [
        f"{parent}{module}{suffix}" for parent in ("", "src/") for suffix in ("/__init__.py", ".py")
    ]
    return (
        [module]
        if module.isidentifier() and any((manifest.folder / place).is_file() for place in places)
        else []
    )
