"""A source tree: which of a folder's files belong in an image, and their hash."""

from __future__ import annotations

import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from rocmimg import process, storage
from rocmimg.errors import InputError
from rocmimg.probe.fingerprints import sha256
from rocmimg.textfiles import read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_NEVER = {".git", ".hg", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".nox", ".hypothesis"}
# Wheels are zip files, which cannot hold a date before 1980.
_FIXED_TIME = 946_684_800


@dataclass(frozen=True)
class Tree:
    root: Path
    #: Where it came from, without credentials.
    origin: str
    revision: str | None = None
    #: A user's working folder, which has ignored files; a fetched tree has none.
    live: bool = False
    exclude: Sequence[str] = ()
    #: Gives a version from git's tags, for build systems that would ask git, which is not in the image.
    describe: Callable[[], str | None] = lambda: None

    @cached_property
    def files(self) -> list[str]:
        listed = _working_files(self.root) if self.live else _walk(self.root, "", None)
        patterns = [*_docker_ignores(self.root), *self.exclude] if self.live else self.exclude
        kept = (path for path in listed if not _is_clutter(path))
        return sorted(_spec(patterns).match_files(kept, negate=True) if patterns else kept)

    @cached_property
    def digest(self) -> str:
        return storage.digest([(name, describe(self.root / name)) for name in self.files])

    def patched(self, patches: Sequence[Path]) -> Tree:
        """A patched copy. The original is never written to."""
        if not patches:
            return self

        def fill(folder: Path) -> None:
            for name in sorted(folders_of(self.files)):  # before any link is there to be taken for one
                storage.make_folder(folder / name)
            for name in self.files:
                shutil.copy(self.root / name, folder / name, follow_symlinks=False)
            for patch in patches:
                # Inside another repository, git would skip every file and still succeed.
                env = os.environ | {"GIT_CEILING_DIRECTORIES": str(folder.parent)}
                done = process.run(["git", "apply", "--whitespace=nowarn", patch], cwd=folder, env=env)
                if done.status:
                    message = f"{patch.name} does not apply to {self.origin}:\n{done.last_words()}"
                    raise InputError(message, "Rebase the patch, or pin the revision that it was made for.")

        for patch in patches:
            if not patch.is_file():
                raise InputError(f"the patch {patch} does not exist", "Correct its path in the recipe.")
        key = storage.digest(self.digest, [sha256(str(patch)) for patch in patches])
        return replace(self, root=storage.cached_folder("patched", key, fill), live=False)

    def as_archive(self) -> Path:
        """One reproducible tar file, which is far cheaper to hand to an engine than thousands of files."""

        def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
            member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", _FIXED_TIME
            member.mode = 0o755 if member.mode & 0o100 else 0o644
            return member

        def fill(folder: Path) -> None:
            with tarfile.open(folder / "source.tar", "w") as tar:
                for name in self.files:
                    tar.add(self.root / name, f"source/{name}", recursive=False, filter=anonymous)

        return storage.cached_folder("archives", self.digest, fill) / "source.tar"


def describe(path: Path) -> str:
    """All that matters about a file in an image. A link is never followed."""
    mode = path.lstat().st_mode
    return f"link {os.readlink(path)}" if stat.S_ISLNK(mode) else f"{mode & 0o100} {sha256(str(path))}"


def folders_of(paths: Iterable[str]) -> set[str]:
    """Every folder that these relative paths pass through."""
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def _spec(patterns: Sequence[str]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(patterns)
    except ValueError as error:
        raise InputError(f"bad ignore pattern: {error}", "Correct it in `exclude` or the ignore file.") from error


def _is_clutter(path: str) -> bool:
    return any(part in _NEVER or part.endswith((".egg-info", ".pyc")) for part in path.split("/"))


def _docker_ignores(root: Path) -> Iterator[str]:
    file = root / ".dockerignore"
    for line in map(str.strip, read_text(file).splitlines() if file.is_file() else ()):
        if line and not line.startswith("#"):  # unlike git's, Docker's patterns all start at the top
            yield "!" * line.startswith("!") + "/" + line.lstrip("!").removeprefix("./").lstrip("/")


def _working_files(root: Path) -> Iterator[str]:
    """Ask git where possible: only git knows which files are tracked although a pattern ignores them."""
    names = []
    if shutil.which("git") and any((folder / ".git").exists() for folder in (root, *root.parents)):
        listing = process.run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=root)
        names = list(dict.fromkeys(filter(None, listing.stdout.split("\0"))))
    if not names:
        yield from _walk(root, "", ())
        return
    environments = tuple(name.removesuffix("pyvenv.cfg") for name in names if name.endswith("/pyvenv.cfg"))
    # git still lists what it tracked in a folder that has since been replaced by a link.
    links = tuple(f"{folder}/" for folder in folders_of(names) if (root / folder).is_symlink())
    for name in names:
        path = root / name
        if name.startswith((*environments, *links)) or path.is_relative_to(storage.cache_root()):
            continue
        if path.is_symlink() or path.is_file():
            yield name
        elif (path / ".git").exists():  # a submodule; any other folder's files are listed by themselves
            yield from (f"{name.rstrip('/')}/{inner}" for inner in _working_files(path))


def _walk(folder: Path, prefix: str, ignores: tuple[tuple[str, GitIgnoreSpec], ...] | None) -> Iterator[str]:
    """With `ignores` of None, .gitignore files are not read."""
    if ignores is not None and (folder / ".gitignore").is_file():
        ignores = (*ignores, (prefix, _spec(read_text(folder / ".gitignore").splitlines())))
    with os.scandir(folder) as entries:
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            name = prefix + entry.name + "/" * is_folder
            verdicts = [spec.check_file(name.removeprefix(base)).include for base, spec in ignores or ()]
            if entry.name in _NEVER or next((verdict for verdict in reversed(verdicts) if verdict is not None), False):
                continue
            if not is_folder:
                yield from [name] if entry.is_symlink() or entry.is_file() else []
            elif not os.path.exists(f"{entry.path}/pyvenv.cfg") and Path(entry.path) != storage.cache_root():
                yield from _walk(Path(entry.path), name, ignores)
