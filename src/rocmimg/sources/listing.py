"""Lists a folder's files, leaving out what git ignores."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rocmimg.errors import InputError
from rocmimg.progress import Progress
from rocmimg.sources import git
from rocmimg.system import storage
from rocmimg.system.textfiles import read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    #: The patterns of each .gitignore on the way down, with the folder that it is in.
    Ignores = tuple[tuple[str, GitIgnoreSpec], ...]

NEVER_LISTED = {
    ".git",
    ".hg",
    "__pycache__",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".nox",
    ".hypothesis",
}


def ignore_spec(patterns: Sequence[str]) -> GitIgnoreSpec:
    """Compile patterns in the syntax of .gitignore."""
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(patterns)
    except ValueError as error:
        raise InputError(
            f"bad ignore pattern: {error}", "Correct it in `exclude` or the ignore file."
        ) from error


def folders_of(paths: Iterable[str]) -> set[str]:
    """Return every folder that these relative paths pass through."""
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def all_files(root: Path) -> Iterator[str]:
    """Yield the files of a fetched tree, in which nothing is ignored."""
    return _walk(root, "", None)


def working_files(root: Path, progress: Progress) -> Iterator[str]:
    """Yield the files of a user's folder that git tracks, or would track.

    Inside a repository only git can tell: it knows the user's own ignore files, and which files are
    tracked although a pattern matches them. If it will not say, that is an error, since a guess
    could put an ignored `.env` into the image.
    """
    repository = _enclosing_repository(root)
    if repository is None:
        yield from _walk(root, "", ())
        return
    if not shutil.which("git"):
        message = f"{root} is in a git repository, and without git its ignored files cannot be told"
        raise InputError(message, "Install git, or give --source a copy that has no .git.")
    progress.step(f"Listing the files of {root}")
    names, submodules = git.working_files(root, repository)
    if not names or names == ["./"]:
        if repository != root:
            progress.warn(
                f"{repository} leaves all of {root} out of git, "
                "so only the .gitignore files in it apply."
            )
        yield from _walk(root, "", ())
        return

    left_out = tuple(f"{folder}/" for folder in _folders_to_leave_out(root, names, progress))
    cache = storage.cache_root()
    for name in names:
        path = root / name
        if name.startswith(left_out) or path.is_relative_to(cache):
            continue
        is_untracked_repository = name.endswith("/")
        if path.is_symlink() or path.is_file():
            yield name
        elif name in submodules or is_untracked_repository:
            for inner in _inner_repository(path, root, progress):
                yield f"{name.rstrip('/')}/{inner}"


def tracked_files(root: Path) -> list[str]:
    """Return the files of a user's folder that git tracks, those of its submodules included."""
    return git.tracked_files(root) if _enclosing_repository(root) else []


def _folders_to_leave_out(root: Path, names: list[str], progress: Progress) -> Iterator[str]:
    """Yield virtual environments, and links under which git still lists what it once tracked."""
    for folder in sorted(folders_of(names)):
        if (root / folder).is_symlink():
            progress.warn(
                f"{root / folder} is now a link, "
                "so the files that git tracks under it stay out of the image."
            )
            yield folder
    for name in names:
        if name.endswith("/pyvenv.cfg"):
            yield name.removesuffix("/pyvenv.cfg")


def _inner_repository(path: Path, root: Path, progress: Progress) -> Iterator[str]:
    if (path / ".git").exists():
        return working_files(path, progress)
    if path.is_dir() and any(path.iterdir()):  # filled by hand
        return _walk(path, "", ())
    command = shlex.join(["git", "-C", str(root), "submodule", "update", "--init", "--recursive"])
    progress.warn(
        f"the submodule {path} is not checked out, so the image lacks it. "
        f"To get it, run `{command}`."
    )
    return iter(())


def _enclosing_repository(root: Path) -> Path | None:
    """Return the nearest folder with a .git. Like git, stop at the edge of the file system."""
    root = root.resolve()
    for folder in (root, *root.parents):
        marker = folder / ".git"
        if marker.is_file():
            return folder
        # One that we may not enter counts too, so that git gets to say why.
        if marker.is_dir() and (not os.access(marker, os.X_OK) or (marker / "HEAD").exists()):
            return folder
        if folder.parent.stat().st_dev != folder.stat().st_dev:
            break
    return None


def _walk(folder: Path, prefix: str, ignores: Ignores | None) -> Iterator[str]:
    """With `ignores` of None, .gitignore files are not read."""
    if ignores is not None and (folder / ".gitignore").is_file():
        ignores = (*ignores, (prefix, ignore_spec(read_text(folder / ".gitignore").splitlines())))
    with os.scandir(folder) as entries:
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            name = f"{prefix}{entry.name}/" if is_folder else f"{prefix}{entry.name}"
            if entry.name in NEVER_LISTED or _is_ignored(name, ignores or ()):
                continue
            if not is_folder:
                if entry.is_symlink() or entry.is_file():
                    yield name
            elif not _is_environment_or_cache(Path(entry.path)):
                yield from _walk(Path(entry.path), name, ignores)


def _is_environment_or_cache(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or folder == storage.cache_root()


def _is_ignored(name: str, ignores: Ignores) -> bool:
    for base, spec in reversed(ignores):  # the nearest file that has an opinion decides
        verdict = spec.check_file(name.removeprefix(base)).include
        if verdict is not None:
            return verdict
    return False
