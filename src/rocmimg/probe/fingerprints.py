"""Hashes of installed files, taken from the files themselves: real bases already disagree with their RECORDs.

The format is JSON Lines: an object for each distribution, then [path, size, mtime, ctime, sha256] for each file.
"""

from __future__ import annotations

import fnmatch
import gzip
import hashlib
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from .cpus import usable_cpus
from .dists import Dist
from .evidence import Rules

Stamp = tuple[int, int, int]
BATCH = 64


@dataclass
class Snapshot:
    name: str
    version: str
    info: str
    files: dict[str, tuple[Stamp, str]] = field(default_factory=dict)


def ignored_by(rules: Rules) -> Callable[[str], object]:
    # Searching for what follows a leading * is five times as fast as matching the whole pattern.
    patterns = [
        fnmatch.translate(pattern[1:])
        if pattern.startswith("*")
        else rf"\A{fnmatch.translate(pattern)}"
        for pattern in rules["unprotected_paths"]
    ]
    return re.compile("|".join(patterns)).search


def stamps(paths: Iterable[str], rules: Rules) -> dict[str, Stamp]:
    """Size, mtime and ctime of the regular files among `paths`, less bytecode and caches."""
    ignored, found = ignored_by(rules), {}
    for path in paths:
        if ignored(path):
            continue
        try:
            status = os.stat(path)
        except OSError:  # RECORDs list files that were never installed
            continue
        if stat.S_ISREG(status.st_mode):
            found[path] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return found


def sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def hash_files(paths: list[str]) -> Iterator[str]:
    # Batches, because a task for each small file costs more than hashing it.
    batches = [paths[start : start + BATCH] for start in range(0, len(paths), BATCH)]
    with ThreadPoolExecutor(usable_cpus()) as pool:
        for digests in pool.map(lambda batch: [sha256(path) for path in batch], batches):
            yield from digests


def write_snapshot(dist: Dist, paths: Iterable[str], rules: Rules, output: TextIO) -> None:
    files = stamps(paths, rules)
    ordered = sorted(files)
    output.write(json.dumps({"name": dist.name, "version": dist.version, "info": dist.info}) + "\n")
    for path, digest in zip(ordered, hash_files(ordered), strict=True):
        output.write(json.dumps([path, *files[path], digest]) + "\n")


def read_snapshots(files: Iterable[Path]) -> Iterator[Snapshot]:
    """One for each name, from the last file that has it: a later step's declared replacement wins."""
    seen: set[str] = set()
    for file in reversed(list(files)):
        current = None
        with gzip.open(file, "rt", encoding="utf-8") as lines:
            for entry in map(json.loads, lines):
                if isinstance(entry, dict):
                    if current:
                        yield current
                    current = None if entry["name"] in seen else Snapshot(**entry)
                    seen.add(entry["name"])
                elif current:
                    current.files[entry[0]] = (tuple(entry[1:4]), entry[4])
        if current:
            yield current


def compare(before: Snapshot, now: dict[str, Stamp]) -> dict[str, list[str]]:
    """The changed, missing and added paths. No write can keep a file's ctime, so equal stamps spare the hash."""
    suspects = [path for path, (stamp, _) in before.files.items() if now.get(path, stamp) != stamp]
    hashes = zip(suspects, hash_files(suspects), strict=True)
    return {
        "changed": [path for path, digest in hashes if digest != before.files[path][1]],
        "missing": sorted(before.files.keys() - now.keys()),
        "added": sorted(now.keys() - before.files.keys()),
    }
