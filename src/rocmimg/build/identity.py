"""The hash behind the immutable tag. It can be had without the base's layers, so a published image is never rebuilt."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rocmimg import __version__
from rocmimg.errors import InputError
from rocmimg.plan.planner import project_tree
from rocmimg.probe.fingerprints import sha256
from rocmimg.recipe.model import Recipe, Source
from rocmimg.secrets import without_credentials
from rocmimg.sources import git
from rocmimg.sources.fetch import Fetcher
from rocmimg.sources.tree import Tree
from rocmimg.system import storage
from rocmimg.system.probe_runner import probe_files
from rocmimg.system.resources import CONSTRAINTS, TEMPLATES

_NOT_OF_THE_IMAGE = {"description", "tested", "base", "arch", "reset", "extends"}
_ADDRESSES = ("git", "rev", "path", "url", "sha256", "index")


def inputs_digest(recipe: Recipe, arch: str, base: str, fetcher: Fetcher, lock: str | None) -> str:
    """`base` is its digest. Paths count by their contents, so every checkout gives the same hash."""
    table = recipe.model_dump(mode="json", exclude=_NOT_OF_THE_IMAGE)
    assert recipe.source
    for source, entry in zip((recipe.source, *recipe.components), (table["source"], *table["components"]), strict=True):
        entry.update(dict.fromkeys(_ADDRESSES), content=_content(source, recipe, fetcher))
    for entry, key in ((table, "template"), *((patch, "file") for patch in table["patches"])):
        entry[key] = entry[key] and _file_digest(Path(entry[key]))
    if recipe.torch:
        table["torch"]["index"] = without_credentials(recipe.torch.index)
    shipped = {
        str(path.relative_to(folder)): _file_digest(path)
        for folder in (TEMPLATES, CONSTRAINTS)
        for path in folder.rglob("*.*")
    }
    return storage.digest(table, arch, base, shipped, probe_files(checks=True), __version__, lock)


def _content(source: Source, recipe: Recipe, fetcher: Fetcher) -> Any:
    if source.git:
        return fetcher.commit(source.git, str(source.rev))
    if source.pypi or not (source.path or source.url):
        # A release never changes, and the project's source already counts.
        return without_credentials(getattr(source, "index", None) or "")
    if source.sha256:
        return source.sha256
    payload = fetcher.fetch_address(source)
    if not isinstance(payload, Tree):
        return _file_digest(payload)
    return project_tree(payload, recipe).digest if source is recipe.source else payload.digest


def _file_digest(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} does not exist", "Correct its path in the recipe.")
    return sha256(str(path))


def revision_of(source: Tree | Path) -> str | None:
    if not isinstance(source, Tree):
        return None
    return source.revision or (git.head(source.root) if source.live else None)
