"""Patterns of tags, in which each * stands for a version."""

from __future__ import annotations

import re
from collections.abc import Iterable

from packaging.version import Version

#: Pre-releases do not match, and neither does a suffix such as -base or -rocm72.
_VERSION = r"(\d+(?:\.\d+)*(?:\.post\d+)?)"


def versions_in(tag: str, pattern: str) -> tuple[Version, ...] | None:
    """Return the version at each * of the pattern, or None if the tag does not match it."""
    match = re.fullmatch(_VERSION.join(map(re.escape, pattern.split("*"))), tag)
    return tuple(map(Version, match.groups())) if match else None


def newest_first(tags: Iterable[str], pattern: str) -> list[str]:
    """Return the tags that match, in the order of their versions."""
    matching = {tag: found for tag in tags if (found := versions_in(tag, pattern)) is not None}
    return sorted(matching, key=lambda tag: (matching[tag], tag), reverse=True)
