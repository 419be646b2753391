"""What a check is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..dists import Dist
from ..evidence import protection
from ..vocabulary import Status

FORMAT = 1


@dataclass
class Expected:
    """Stored in an image as expected.json. None means "not known", as for an image that we did not build."""

    rules: dict[str, Any]
    format: int = FORMAT
    arch: str | None = None
    notice: str | None = None
    protected: list[str] | None = None
    #: Name and version of each distribution in the base.
    base: dict[str, str] | None = None
    #: The whole installed set; a version of None accepts any.
    locked: dict[str, str | None] | None = None
    #: Names that may be absent or present in any version, because a step said that it replaces them.
    unlocked: list[str] = field(default_factory=list)
    #: What the build compiled.
    built: list[str] = field(default_factory=list)
    #: Pairs of package and requirement name, either of which may be "*".
    inherited_breaks: list[list[str]] | None = None
    declared_breaks: list[list[str]] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    gpu_imports: list[str] = field(default_factory=list)
    allow_cuda: dict[str, str] = field(default_factory=dict)
    needs_flash_attn: bool = False
    skip: list[str] = field(default_factory=list)
    #: The text that each of the seal's files must hold, and the installer variables that it was made for.
    seal: dict[str, Any] | None = None
    #: Fingerprint files, oldest first. The runner fills this in.
    fingerprints: list[str] = field(default_factory=list)

    def protects(self, dist: Dist) -> bool:
        if self.protected is not None:
            return dist.name in self.protected or dist.name in self.rules["triton_names"]
        return protection(dist.name, dist.kind, False, self.rules) is not None

    def is_added(self, dist: Dist) -> bool:
        return (
            self.base is None or self.base.get(dist.name) != dist.version or dist.name in self.built
        )


class Result(NamedTuple):
    status: Status
    detail: str
    #: Set only when a check reports for another one.
    id: str = ""


NO_ARCH = Result(Status.NOT_CHECKED, "no arch is known; pass --arch")


def some(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    listed = [str(item) for item in items]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return separator.join(listed[:limit]) + more


def describe(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1]}"[:400]
