"""Turns the ways in which a project names an address into a recipe's `source` table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit, urlunsplit

from packaging.markers import InvalidMarker, Marker

from rocmimg.errors import InputError
from rocmimg.project.manifest import Manifest
from rocmimg.project.tables import Table

#: The keys that mean the same to uv and to a recipe.
_SHARED_KEYS = ("git", "url", "path", "subdirectory")


def local_path(location: str) -> str:
    """Return the path in a `file:` address, or the text itself if it is a plain path."""
    if location.startswith("file:"):
        return unquote(re.sub(r"^file:(//)?", "", location))
    return location


def source_of_address(url: str) -> Table:
    """Read the address after the `@` of a requirement."""
    if url.startswith("file:") or "://" not in url:
        return {"path": local_path(url)}
    parts = urlsplit(url.removeprefix("git+"))
    fragment = parse_qs(parts.fragment)
    source: Table = {key: fragment[key][0] for key in ("subdirectory", "sha256") if key in fragment}
    if not url.startswith("git+"):
        return source | {"url": urlunsplit(parts._replace(fragment=""))}
    path, _, rev = parts.path.partition("@")
    repository = urlunsplit(parts._replace(path=path, fragment=""))
    return source | {"git": repository, "rev": rev or "HEAD", "submodules": True}


def source_in_manifest(manifest: Manifest, name: str, markers: Mapping[str, str]) -> Table | None:
    """Read the first entry of [tool.uv.sources] that applies to `name`, if there is one."""
    for entry in manifest.uv_sources(name):
        if "index" in entry or not _entry_applies(entry, markers, manifest, name):
            continue
        if entry.get("workspace"):
            return {"path": _workspace_member(manifest.root, name)}
        source = {key: value for key, value in entry.items() if key in _SHARED_KEYS}
        if "git" in entry:
            source["rev"] = entry.get("rev") or entry.get("tag") or entry.get("branch") or "HEAD"
            source["submodules"] = True
        return source
    return None


def _entry_applies(entry: Table, markers: Mapping[str, str], manifest: Manifest, name: str) -> bool:
    try:
        return "marker" not in entry or Marker(entry["marker"]).evaluate(markers)
    except InvalidMarker as error:
        message = f"{manifest.path}: tool.uv.sources.{name} has a bad marker"
        raise InputError(message, "Correct it.") from error


def _workspace_member(root: Path, name: str) -> Path:
    for pattern in Manifest(root, root).pyproject.entries("tool", "uv", "workspace", "members"):
        for folder in sorted(root.glob(pattern)):
            if (folder / "pyproject.toml").is_file() and Manifest(folder, root).name == name:
                return folder
    message = f"no member of the uv workspace is named {name}"
    raise InputError(message, "Correct [tool.uv.workspace].")
