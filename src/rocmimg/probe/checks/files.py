"""Checks that protected packages still hold their own files."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from ..dists import every_dist, installed
from ..fingerprints import compare, ignored_by, read_snapshots, stamps
from ..vocabulary import Status
from .model import Expected, Result, some


def protected_files_unchanged(expected: Expected) -> Result:
    if not expected.fingerprints or expected.protected is None:
        return Result(
            Status.NOT_CHECKED,
            "nothing to compare with; pass --base, or run `rocmimg guard` before installing",
        )
    dists, problems, seen, count = installed(), [], set(), 0
    for before in read_snapshots(map(Path, expected.fingerprints)):
        if before.name not in expected.protected:
            continue
        seen.add(before.name)
        count += len(before.files)
        dist = dists.get(before.name)
        if dist is None:
            if before.name not in expected.unlocked:
                problems.append(f"{before.name} {before.version} was uninstalled")
        elif dist.info != before.info:
            problems.append(
                f"{before.name} {before.version} was replaced by {dist.version} in {dist.location}"
            )
        else:
            differences = compare(
                before, stamps({*before.files, *dist.footprint()}, expected.rules)
            )
            if dist.checkout:
                del differences["added"]  # working in a checkout leaves files there
            if paths := [path for listed in differences.values() for path in listed]:
                counts = ", ".join(
                    f"{len(listed)} {how}" for how, listed in differences.items() if listed
                )
                problems.append(
                    f"{dist}: {counts}, such as {paths[0]}{_culprits(set(paths), dist.info)}"
                )
    problems += [
        f"{name} has no fingerprint"
        for name in expected.protected
        if name not in seen and name in dists
    ]
    if problems:
        fix = "Rebuild without that install, or declare it with `replaces` in the recipe."
        return Result(Status.FAILED, f"{some(problems, separator='; ')}. {fix}")
    return Result(Status.PASSED, f"{count} files of {some(sorted(seen))} are unchanged")


def _culprits(paths: set[str], own_info: str) -> str:
    others = [
        dist
        for dist in every_dist()
        if dist.info != own_info and not paths.isdisjoint(dist.recorded())
    ]
    return f", written by {some(others)}" if others else ""


def one_owner_each(expected: Expected) -> Result:
    dists, ignored = every_dist(), ignored_by(expected.rules)
    owner: dict[str, int] = {}
    shared: dict[tuple[int, int], list[str]] = defaultdict(list)
    for index, dist in enumerate(dists):
        for path in dist.recorded():
            if owner.setdefault(path, index) != index and not ignored(path):
                shared[owner[path], index].append(path)
    problems: list[str] = []
    inherited: list[str] = []
    for indexes, paths in shared.items():
        pair = [dists[index] for index in indexes]
        if any(map(expected.protects, pair)):
            is_triton = all(dist.name in expected.rules["triton_names"] for dist in pair)
            text = f"{pair[0]} and {pair[1]} both own {len(paths)} path(s), such as {max(paths)}"
            (problems if is_triton or any(map(expected.is_added, pair)) else inherited).append(text)
    if problems:
        fix = "One has overwritten the other, and uninstalling it does not repair that: rebuild without it."
        return Result(Status.FAILED, f"{some(problems, separator='; ')}. {fix}")
    if inherited:
        return Result(Status.WARNING, f"already so in the base: {some(inherited, separator='; ')}")
    return Result(Status.PASSED, "no path of a protected package, triton/ included, has two owners")
