"""The folder that is handed to the engine."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Collection, Mapping
from pathlib import Path

from rocmimg import storage
from rocmimg.recipe.tree import describe

#: Contents, or a file to copy, by path in the context.
Files = dict[str, bytes | Path]


def under(folder: str, files: Mapping[str, bytes | Path]) -> Files:
    return {f"{folder}/{name}": content for name, content in files.items()}


def digest_of(files: Mapping[str, bytes | Path]) -> str:
    return storage.digest(
        {name: describe(content) if isinstance(content, Path) else content for name, content in files.items()}
    )


def synchronise(folder: Path, files: Files, managed: Collection[str]) -> bool:
    """Make the `managed` entries of `folder` hold exactly `files`, and say whether that changed anything.

    Unchanged files are not touched, so the engine does not read them again. A changed one always gets a new mtime,
    because BuildKit would miss a change that kept both size and mtime.
    """
    changed = False
    for top in managed:
        for parent, subfolders, names in os.walk(folder / top, topdown=False):
            prefix = os.path.relpath(parent, folder)
            for name in (*names, *(name for name in subfolders if os.path.islink(f"{parent}/{name}"))):
                if f"{prefix}/{name}" not in files or os.path.isdir(f"{parent}/{name}"):
                    os.unlink(f"{parent}/{name}")
                    changed = True
            if not os.listdir(parent):
                os.rmdir(parent)
    made: set[Path] = set()
    for name, content in files.items():
        target = folder / name
        if _is_current(target, content):
            continue
        changed = True
        for parent_folder in reversed(
            [path for path in target.parents if path.is_relative_to(folder) and path not in made]
        ):
            parent_folder.mkdir(parents=True, exist_ok=True)
            if parent_folder != folder:
                parent_folder.chmod(0o755)  # whatever the umask, the image's user must be able to read it
            made.add(parent_folder)
        target.unlink(missing_ok=True)
        if isinstance(content, bytes):
            target.write_bytes(content)
        else:
            shutil.copyfile(content, target, follow_symlinks=False)
        if not target.is_symlink():
            target.chmod(_mode(content))
    for top in managed:
        (folder / top).mkdir(parents=True, exist_ok=True)
    return changed


def _mode(content: bytes | Path) -> int:
    return 0o755 if isinstance(content, Path) and content.stat().st_mode & 0o100 else 0o644


def _is_current(target: Path, content: bytes | Path) -> bool:
    try:
        status = target.lstat()
    except FileNotFoundError:
        return False
    if isinstance(content, Path) and content.is_symlink():
        return stat.S_ISLNK(status.st_mode) and os.readlink(target) == os.readlink(content)
    if status.st_mode != stat.S_IFREG | _mode(content):
        return False
    if isinstance(content, bytes):
        return target.read_bytes() == content
    with target.open("rb") as old, content.open("rb") as new:
        while (chunk := new.read(1 << 20)) == old.read(1 << 20):
            if not chunk:
                return True
    return False
