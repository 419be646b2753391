"""Compares a solution with the versions that the project's own lock has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from packaging.version import InvalidVersion, Version

from rocmimg.plan.lock import Resolution
from rocmimg.project.findings import Action, Finding
from rocmimg.project.tested import Tested

LOCK_COMES_FIRST = "rocmimg's own lock comes first; --upgrade sets it aside"


def is_same_release(version: str, other: str) -> bool:
    """Compare two versions without their local labels."""
    try:
        return Version(Version(version).public) == Version(Version(other).public)
    except InvalidVersion:
        return False


def departures(
    tested: Tested,
    names: Iterable[str],
    versions: Mapping[str, str],
    reason_for: Callable[[str], str],
) -> Iterator[Finding]:
    """Yield a row for each of `names` whose version is not the tested one, and one for the rest."""
    same = 0
    for name in sorted(set(names) & tested.versions.keys() & versions.keys()):
        if is_same_release(versions[name], tested.versions[name]):
            same += 1
        else:
            subject = f"{name} {versions[name]}, not {tested.versions[name]}"
            yield Finding(Action.DEPARTED, name, subject, reason_for(name))
    reason = f"{same} of the versions that it names are used"
    yield Finding(Action.KEPT, tested.file_name, tested.file_name, reason)


def against_current_lock(
    resolution: Resolution, tested: Tested | None, roots: Iterable[str], versions: Mapping[str, str]
) -> list[Finding]:
    """Return a resolution's findings, true to the project's lock as it is now.

    A committed rocmimg lock outlasts changes to the project's own, so its rows may be out of date.
    """
    if resolution.tested == (tested.digest if tested else None):
        return resolution.findings
    findings = [
        row for row in resolution.findings if row.action not in (Action.DEPARTED, Action.KEPT)
    ]
    if tested:
        names = [*roots, *(package.name for package in resolution.packages)]
        findings += departures(tested, names, versions, lambda _: LOCK_COMES_FIRST)
    return findings
