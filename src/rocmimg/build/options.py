"""What the shared flags say."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    base: str | None = None
    #: Use the base with this digest, whatever its tag points to on this machine.
    base_digest: str | None = None
    source: str | None = None
    extras: Sequence[str] = ()
    engine: str | None = None
    network: str | None = None
    lock: Path | None = None
    locked: bool = False
    upgrade: bool = False
    no_exclude_newer: bool = False
    skip_checks: Sequence[str] = ()
    tags: Sequence[str] = ()
    registry: str | None = None
    builder: str | None = None
    cache_from: Sequence[str] = ()
    cache_to: Sequence[str] = ()
