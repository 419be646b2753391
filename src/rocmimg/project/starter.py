"""Proposes a first recipe for a project, from its manifest alone."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import jinja2
from packaging.utils import canonicalize_name
from pydantic import BaseModel

from rocmimg.errors import InputError
from rocmimg.image.reference import Reference
from rocmimg.policy import load_policy
from rocmimg.project.manifest import Manifest
from rocmimg.project.metadata import require_extras
from rocmimg.project.requirements_file import read_with_includes
from rocmimg.recipe.load import RECIPE_FILE, project_name
from rocmimg.system import storage
from rocmimg.system.resources import CONSTRAINTS, TEMPLATES
from rocmimg.system.textfiles import read_text, read_toml


class KnownBase(BaseModel):
    """An entry of constraints/bases.toml."""

    needs: list[str]
    why: str
    has: list[str]
    images: dict[str, str]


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
    """Return the text of a first recipe. Without `base`, one that suits the project is chosen."""
    manifest = Manifest(folder, folder)
    if not manifest.installable and not (folder / "requirements.txt").is_file():
        message = f"{folder} has no [project] table, setup.py or requirements.txt"
        raise InputError(message, "Run this in a Python project.")
    chosen_extras: list[str] = [canonicalize_name(extra) for extra in extras]
    needed = _needed_names(manifest, chosen_extras)
    known_base = _base_for(needed)

    if base:
        # What a user's own base holds is not known here; `plan` will say.
        lacking = needed & {"flash-attn"}
        why = "The base that was asked for"
    else:
        lacking = _lacking_in(known_base, needed)
        why = known_base.why
    other_extras = [
        extra
        for extra in manifest.extras
        if extra not in chosen_extras and re.fullmatch(r"[\w-]+", extra)
    ]
    return _template().render(
        name=project_name(folder),
        extras=chosen_extras,
        other_extras=other_extras,
        today=datetime.datetime.now(datetime.timezone.utc).date(),
        imports=_own_module(manifest) or ["torch"],
        triton_flash_attn="flash-attn" in lacking,
        drop=sorted(lacking - {"flash-attn"}),
        why=why,
        images=_images(known_base, archs, base),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.get_template("rocmimg.toml.j2")


def _base_for(needed: set[str]) -> KnownBase:
    catalogue = [KnownBase(**entry) for entry in read_toml(CONSTRAINTS / "bases.toml")["base"]]
    for entry in catalogue:
        if needed.intersection(entry.needs):
            return entry
    return catalogue[-1]


def _lacking_in(base: KnownBase, needed: Collection[str]) -> set[str]:
    """Return the needed names that only a base can supply, and that this one does not."""
    policy = load_policy()
    base_only = {name for name in needed if policy.base_only(name)}
    return base_only - {*base.has, *policy.triton_names}


def _images(known_base: KnownBase, archs: Sequence[str], own_base: str | None) -> dict[str, str]:
    wanted = [load_policy().arch(arch) for arch in archs] or list(known_base.images)
    if own_base:
        Reference.parse(own_base)
        return dict.fromkeys(wanted, own_base)
    for arch in wanted:
        if arch not in known_base.images:
            raise InputError(f"the catalogue has no base for {arch}", "Pass --base IMAGE.")
    return {arch: known_base.images[arch] for arch in wanted}


def _needed_names(manifest: Manifest, extras: list[str]) -> set[str]:
    """Return the names that the project and these extras of it require directly."""
    names = set()
    files = []
    if not manifest.is_static:
        names |= _names_in_setup_py(manifest.folder / "setup.py")
        if (manifest.folder / "requirements.txt").is_file():
            files.append(manifest.folder / "requirements.txt")

    # None stands for the project's own dependencies. An extra may ask for other extras.
    pending: list[str | None] = [None]
    if manifest.is_static:
        pending += extras
    seen = set()
    while pending:
        extra = pending.pop()
        if extra in seen:
            continue
        seen.add(extra)
        if extra:
            require_extras(str(manifest.name), [extra], manifest.extras)
        files += manifest.files_for(extra)
        for need in manifest.needs_for(extra):
            names.add(need.name)
            if need.name == manifest.name:
                pending += need.extras

    for path in files:
        for file in read_with_includes(path, manifest.root):
            if not file.is_constraints:
                names.update(line.need.name for line in file.lines if line.need)
    return names


def _names_in_setup_py(file: Path) -> set[str]:
    """This only guesses at the base, so a name in quotes is enough, and nothing need be run."""
    if not file.is_file():
        return set()
    listed = re.search(r"install_requires\s*=\s*\[(.*?)\]\s*[,\n)]", read_text(file), re.DOTALL)
    if not listed:
        return set()
    quoted = re.findall(r"""["']([A-Za-z]\w*(?:-\w+)*)""", listed[1])
    return {canonicalize_name(name) for name in quoted}


def _own_module(manifest: Manifest) -> list[str]:
    """Return the module that has the project's name, if there is one."""
    module = (manifest.name or manifest.folder.name).replace("-", "_")
    if not module.isidentifier():
        return []
    for parent in (manifest.folder, manifest.folder / "src"):
        if (parent / module / "__init__.py").is_file() or (parent / f"{module}.py").is_file():
            return [module]
    return []
