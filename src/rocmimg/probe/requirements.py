"""Finds unmet requirements: `pip check`, but knowing that Triton's names are one package.

The host calls this too. In an image it borrows the `packaging` library that is there, or pip's copy.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .dists import canonical

if TYPE_CHECKING:
    from packaging.requirements import Requirement
    from packaging.version import Version
else:
    try:
        from packaging.requirements import Requirement
        from packaging.version import Version
    except ImportError:
        from pip._vendor.packaging.requirements import Requirement
        from pip._vendor.packaging.version import Version

__all__ = ["Break", "Version", "applies", "as_release", "find_breaks", "parse_all", "satisfies"]


class Break(NamedTuple):
    package: str
    needs: str
    requirement: str
    found: str | None

    def __str__(self) -> str:
        return f"{self.package} needs {self.requirement} but finds {self.found or 'none'}"


def parse_all(lines: Sequence[str]) -> Iterator[Requirement]:
    """The results are shared, so copy one before changing it."""
    return filter(None, map(_parse, lines))


@functools.cache
def _parse(line: str) -> Requirement | None:
    try:
        return Requirement(line)
    except ValueError:  # old metadata that no installer enforces either
        return None


def applies(
    requirement: Requirement, markers: Mapping[str, str], extras: Collection[str] = ()
) -> bool:
    marker = requirement.marker
    return marker is None or any(
        marker.evaluate({**markers, "extra": extra}) for extra in ("", *extras)
    )


def as_release(version: str) -> str:
    """ROCm builds such as 2.9.0a0+git7bcbafe are the release that they precede, as far as users' pins go."""
    parsed = Version(version)
    post = f".post{parsed.post}" if parsed.post is not None else ""
    return parsed.base_version + post + (f"+{parsed.local}" if parsed.local else "")


def satisfies(version: str, requirement: Requirement, *, protected: bool = False) -> bool:
    try:
        readings = [Version(version), *([Version(as_release(version))] if protected else [])]
    except ValueError:
        return not requirement.specifier
    return any(requirement.specifier.contains(reading, prereleases=True) for reading in readings)


def find_breaks(
    packages: Mapping[str, tuple[str, Sequence[str]]],
    markers: Mapping[str, str],
    protected: Collection[str],
    triton_names: Sequence[str],
    extras: Mapping[str, Collection[str]] | None = None,
) -> list[Break]:
    """`packages` maps each name to its version and requirement lines."""
    versions = {name: version for name, (version, _) in packages.items()}
    if triton := next((versions[name] for name in triton_names if name in versions), None):
        versions = dict.fromkeys(triton_names, triton) | versions
    breaks = []
    for name, (_, lines) in sorted(packages.items()):
        for requirement in parse_all(lines):
            needs = canonical(requirement.name)
            found = versions.get(needs)
            if applies(requirement, markers, (extras or {}).get(name, ())) and not (
                found and satisfies(found, requirement, protected=needs in protected)
            ):
                breaks.append(Break(name, needs, f"{needs}{requirement.specifier}", found))
    return breaks
