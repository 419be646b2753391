"""Writes moves into a recipe's text. Its comments and its layout stay."""

from __future__ import annotations

import datetime
from collections.abc import Iterable
from typing import Any

import tomlkit
from packaging.utils import canonicalize_name
from tomlkit.items import InlineTable

from rocmimg.bump.moves import Move, Subject
from rocmimg.bump.patterns import versions_in
from rocmimg.policy import load_policy


def rewritten(text: str, moves: Iterable[Move]) -> str:
    """Return the text with the moves made. What the recipe only inherited, it now overrides."""
    document = tomlkit.parse(text)
    for move in moves:
        if move.subject is Subject.DATE:
            document["exclude-newer"] = datetime.date.fromisoformat(move.new)
        elif move.subject is Subject.SOURCE:
            _set_rev(document.setdefault("source", {}), move, may_comment=True)
        elif move.subject is Subject.COMPONENT:
            entry = _component(document, move.name)
            _set_rev(entry, move, may_comment=not isinstance(entry, InlineTable))
        elif not move.name:
            document["base"] = move.new
        else:
            bases = document.setdefault("base", {})
            keys = [key for key in bases if load_policy().arch(key) == move.name]
            bases[keys[0] if keys else move.name] = move.new
    return tomlkit.dumps(document)


def _component(document: Any, name: str) -> Any:
    entries = document.setdefault("components", tomlkit.aot())
    if all(canonicalize_name(entry["name"]) != name for entry in entries):
        entries.append({"name": name})
    (found,) = [entry for entry in entries if canonicalize_name(entry["name"]) == name]
    return found


def _set_rev(table: Any, move: Move, may_comment: bool) -> None:
    """Set the commit, and name its tag in a comment. Only a comment that is a tag is replaced."""
    table["rev"] = move.new
    if not may_comment or "*" not in move.track:
        return
    item = table if isinstance(table, InlineTable) else table.item("rev")
    comment = item.trivia.comment.lstrip("# ")
    if not comment or versions_in(comment, move.track) is not None:
        item.trivia.comment_ws = item.trivia.comment_ws or "  "
        item.trivia.comment = f"# {move.note}"
