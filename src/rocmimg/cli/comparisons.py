"""A comparison of two locks or images, as a person reads it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rocmimg.cli.terminal import note, say, show_table
from rocmimg.diff.snapshot import Comparison

_HEADER = ("section", "name", "old", "new")
_LONG_HASH = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{28,52}\b")


def _rows(comparison: Comparison) -> Iterator[list[str]]:
    for change in comparison.changes:
        values = ["-" if value is None else value for value in (change.old, change.new)]
        yield [change.section.value, change.name, *(_LONG_HASH.sub(r"\1", it) for it in values)]


def _remarks(comparison: Comparison) -> Iterator[str]:
    if not comparison.changes:
        yield "No differences."
    if comparison.not_compared:
        sections = ", ".join(comparison.not_compared)
        yield f"Not compared, since the two do not both tell: {sections}."


def show_comparison(comparison: Comparison, *, aside: bool = False) -> None:
    """Print a table of the changes. `aside` sends it to standard error."""
    if comparison.changes:
        show_table(_HEADER, list(_rows(comparison)), aside=aside)
    for remark in _remarks(comparison):
        if aside:
            note(remark)
        else:
            say(remark)


def as_markdown(comparison: Comparison) -> str:
    """Return the same as Markdown."""
    lines = []
    if comparison.changes:
        lines = [f"| {' | '.join(map(str.capitalize, _HEADER))} |", "|---|---|---|---|"]
    for row in _rows(comparison):
        cells = [re.sub(r"([\\|`*_<\[])", r"\\\1", " ".join(cell.split())) for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n\n".join(filter(None, ["\n".join(lines), *_remarks(comparison)]))
