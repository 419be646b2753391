"""Turns a TARGET into a recipe, and a recipe into the settings for one arch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rocmimg.errors import InputError, nearest
from rocmimg.policy import load_policy
from rocmimg.recipe import model
from rocmimg.recipe.merge import ORIGINS, merge
from rocmimg.recipe.model import Recipe, requirement_name
from rocmimg.system.resources import builtin_recipes
from rocmimg.system.textfiles import read_toml

RECIPE_FILE = "rocmimg.toml"
MAX_EXTENDS = 16
_TABLES: dict[str, type[model.Table]] = {
    "source": model.Source,
    "components": model.Component,
    "patches": model.Patch,
    "shell": model.Shell,
    "torch": model.Torch,
    "run": model.Run,
    "smoke": model.Smoke,
}


@dataclass(frozen=True)
class Target:
    """A recipe with everything that it extends merged in, and its paths made absolute."""

    table: dict[str, Any]
    #: What to call it in messages.
    label: str
    #: Where its locks are kept.
    home: Path
    #: What the user typed.
    argument: str

    @property
    def name(self) -> str:
        return str(self.table["name"])

    @property
    def archs(self) -> list[str]:
        """Those that it names a base for. Empty when one base serves all."""
        bases = self.table.get("base", {})
        return list(bases) if isinstance(bases, dict) else []

    def for_arch(self, arch: str, changes: Mapping[str, Any] | None = None) -> Recipe:
        """The recipe with the arch's overlay and then `changes` applied. Its `base` is one image."""
        table = merge(self.table, self.table.get("arch", {}).get(arch, {}))
        _validated(dict(changes or {}), "the command line")
        table = merge(table | {"arch": {}}, dict(changes or {})) | {"reset": []}
        if isinstance(bases := table.get("base", {}), dict):
            if arch not in bases:
                has = f"; it has {', '.join(bases)}" if bases else ""
                raise InputError(
                    f"{self.label} names no base for {arch}{has}",
                    "Pass --base IMAGE, or add one to [base].",
                )
            table["base"] = bases[arch]
        recipe = _validated(table, self.label)
        _raise_all(self.label, list(_contradictions(recipe)))
        return recipe


def load_target(target: str) -> Target:
    """A built-in stack's name wins over a folder of that name; write ./name for the folder."""
    builtin, path = builtin_recipes(), Path(target).absolute()
    if target in builtin:
        return Target(_read_chain(builtin[target], ()), target, Path.cwd(), target)
    if not path.exists():
        hint = f"Name a recipe file, a project folder, or one of: {', '.join(builtin)}."
        raise InputError(
            f"there is no stack, file or folder {target!r}.{nearest(target, builtin)}", hint
        )
    path = path.resolve()
    if path.name in ("pyproject.toml", "requirements.txt"):
        path = path.parent
    file, home = (path / RECIPE_FILE, path) if path.is_dir() else (path, path.parent)
    table = _read_chain(file, ()) if file.exists() else {}
    table.setdefault("source", {"path": str(home)})
    if not table.get("name"):
        table["name"] = project_name(Path(table["source"].get("path") or home))
    return Target(table, str(file) if file.exists() else str(home), home, target)


def source_from_flag(text: str) -> dict[str, str]:
    """What --source means: DIR, ARCHIVE, URL@REF or pypi:NAME==VERSION."""
    if Path(text).exists():
        return {"path": str(Path(text).resolve())}
    if text.startswith("pypi:") or re.fullmatch(r"[\w.-]+==[\w.+!]+", text):
        return {"pypi": text.removeprefix("pypi:")}
    if re.match(r"https?://.*\.(tar(\.\w+)?|tgz|zip|whl)$", text):
        return {"url": text}
    # The first @ may belong to the user in git@host:path or https://user@host/path.
    match = re.fullmatch(
        r"((?:\w+://[^/]*/|[\w.-]+@[\w.-]+:)?[^@]+)@([^@:]+)", text.removeprefix("git+")
    )
    if match and not re.fullmatch(r"\w+:/+[^/]*", match[1]):
        return {
            "git": str(Path(match[1]).resolve()) if Path(match[1]).exists() else match[1],
            "rev": match[2],
        }
    hint = "Give a folder, an archive, a git address as URL@REF, or pypi:NAME==VERSION."
    raise InputError(f"--source {text!r} does not exist", hint)


def project_name(folder: Path) -> str:
    manifest = folder / "pyproject.toml"
    project = read_toml(manifest).get("project") if manifest.is_file() else None
    name = project.get("name") if isinstance(project, dict) else None
    return "-".join(re.findall(r"[a-z0-9]+", str(name or folder.name).lower())) or "project"


def _read_chain(file: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if file in children or len(children) > MAX_EXTENDS:
        chain = " -> ".join(path.name for path in (*children, file))
        raise InputError(
            f"`extends` goes in a circle, or more than {MAX_EXTENDS} deep: {chain}",
            "Remove one link.",
        )
    table = read_toml(file)
    if not table:
        raise InputError(
            f"{file} is empty", "Run `rocmimg init` to start a recipe, or delete the file."
        )
    problems = _name_archs(table)
    _validated(table, str(file), problems)
    _anchor_paths(table, file.parent)
    if not (parent := table.pop("extends", None)):
        return table
    builtin = builtin_recipes()
    parent_file = builtin.get(parent) or (file.parent / parent).resolve()
    if not parent_file.is_file():
        _raise_all(
            str(file), [f"extends: there is no stack or file {parent!r}.{nearest(parent, builtin)}"]
        )
    inherited = _read_chain(parent_file, (*children, file))
    inherited.pop("tested", None)
    return merge(inherited, table) | {"reset": []}


def _name_archs(table: dict[str, Any]) -> list[str]:
    """Rewrite keys such as MI300X to gfx names, and return the problems."""
    problems = []
    for key in ("base", "arch"):
        for written in list(table[key]) if isinstance(table.get(key), dict) else ():
            try:
                arch = load_policy().arch(written)
            except InputError as error:
                problems.append(f"{key}.{written}: {error}")
                continue
            if arch != written and arch in table[key]:
                problems.append(f"{key}.{written}: {arch} is given twice")
            table[key][arch] = table[key].pop(written)
    return problems


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    places = [
        (table, "template"),
        (table.get("source", {}), "path"),
        (table.get("source", {}), "git"),
    ]
    for settings in (table, *table.get("arch", {}).values()):
        places += [
            (entry, key) for entry in settings.get("components", []) for key in ("path", "git")
        ]
        places += [(entry, "file") for entry in settings.get("patches", [])]
    for entry, key in places:
        if key in entry and (key != "git" or ":" not in entry[key]):
            entry[key] = str((folder / Path(entry[key]).expanduser()).resolve())


def _validated(table: dict[str, Any], label: str, known: list[str] | None = None) -> Recipe:
    problems = list(known or [])
    try:
        recipe = Recipe.model_validate(table)
    except ValidationError as error:
        problems += [text for problem in error.errors() if (text := _describe(problem, table))]
        _raise_all(label, problems)
        raise
    for settings in (recipe, *recipe.arch.values()):
        problems += [
            f"reset: {key!r} is not a key.{nearest(key, _keys(Recipe))}"
            for key in settings.reset
            if key not in _keys(Recipe)
        ]
    _raise_all(label, problems)
    return recipe


def _keys(table: type[model.Table]) -> list[str]:
    return [name.replace("_", "-") for name in table.model_fields]


def _describe(problem: Mapping[str, Any], table: dict[str, Any]) -> str | None:
    place = [part for part in problem["loc"] if part != "[key]"]
    if place[0] == "base":  # each member of the union reports; only the one that was meant matters
        if str(place[1]).startswith("dict") != isinstance(table["base"], dict):
            return None
        del place[1]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        owner = next((_TABLES[part] for part in reversed(place[:-1]) if part in _TABLES), None)
        key = str(place[-1])
        suggestion = nearest(
            key.lower(), _keys(owner or (Recipe if len(place) == 1 else model.Settings))
        )
        if owner and key in _keys(Recipe):
            suggestion = " Top-level keys must come before the first [table]."
        message = f"unknown key.{suggestion}"
    return (
        "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
        + f": {message}"
    )


def _contradictions(recipe: Recipe) -> Iterator[str]:
    sources: dict[str, model.Source | None] = {"source": recipe.source}
    sources |= {f"components.{entry.name}": entry for entry in recipe.components}
    for place, source in sources.items():
        origins = [
            key for key in ORIGINS if getattr(source, key.replace("-", "_"), None) is not None
        ]
        if len(origins) != 1:
            yield f"{place}: give exactly one of git, path, pypi and url"
        elif source and bool(source.git) != bool(source.rev):
            yield f"{place}: `git` and `rev` go together"
    names = [entry.name for entry in recipe.components]
    yield from (
        f"components: {name} is given twice" for name in sorted(set(names)) if names.count(name) > 1
    )
    for number, patch in enumerate(recipe.patches):
        if bool(patch.file) == bool(patch.in_source):
            yield f"patches[{number}]: give exactly one of file and in-source"
        if patch.component and patch.directory:
            yield f"patches[{number}]: give at most one of component and directory"
        if patch.component and patch.component not in names:
            yield f"patches[{number}]: there is no component {patch.component!r}.{nearest(patch.component, names)}"
    wanted = {requirement_name(line) for line in (*recipe.add, *recipe.no_deps)}
    for name in sorted({*recipe.drop, *recipe.remove} & {*wanted, *names, *recipe.keep}):
        yield f"{name} is both asked for and dropped or removed"
    yield from (f"{name} is in both env and unset" for name in recipe.unset if name in recipe.env)


def _raise_all(label: str, problems: list[str]) -> None:
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(
            f"{label} has {len(problems)} problem(s):{lines}",
            "docs/recipes.md describes every key.",
        )
