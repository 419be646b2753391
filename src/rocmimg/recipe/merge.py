"""Lays one recipe table over another, for `extends` and for per-arch overlays."""

from __future__ import annotations

from typing import Any

from packaging.utils import canonicalize_name

from rocmimg.recipe.model import requirement_name

ORIGINS = ("git", "path", "pypi", "url", "in-source")
_OF_AN_ORIGIN = (*ORIGINS, "rev", "submodules", "sha256", "subdirectory", "index")


def merge(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Tables merge and lists grow, so that changing one thing loses nothing else. Both tables are already valid."""
    merged = {key: value for key, value in under.items() if key not in over.get("reset", ())}
    for key, value in over.items():
        old = merged.get(key)
        if key == "source" and old:
            merged[key] = _merge_source(old, value)
        elif key == "components" and old:
            by_name = {canonicalize_name(entry["name"]): entry for entry in old}
            for entry in value:
                name = canonicalize_name(entry["name"])
                by_name[name] = _merge_source(by_name.get(name, {}), entry)
            merged[key] = list(by_name.values())
        elif key in ("add", "override", "no-deps") and old:
            names = {requirement_name(line) for line in value}
            merged[key] = [line for line in old if requirement_name(line) not in names] + value
        elif isinstance(old, dict) and isinstance(value, dict):
            merged[key] = merge(old, value)
        elif isinstance(old, list) and key not in ("requirements", "packages"):
            merged[key] = old + [item for item in value if item not in old]
        else:
            merged[key] = value
    return merged


def _merge_source(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    if any(key in over for key in ORIGINS):
        under = {key: value for key, value in under.items() if key not in _OF_AN_ORIGIN}
    lists = {key: over[key] for key in ("requires",) if key in over}
    return merge(under, over) | lists
