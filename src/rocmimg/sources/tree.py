"""A source tree: which of a folder's files belong in an image, and their hash."""

from __future__ import annotations

import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from rocmimg.errors import InputError
from rocmimg.progress import Progress
from rocmimg.sources import git, listing
from rocmimg.system import storage
from rocmimg.system.textfiles import read_text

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
    version_from_tags: Callable[[], str | None] = lambda: None
    #: Hears of what is left out unasked.
    progress: Progress = field(default_factory=Progress, compare=False)

    @cached_property
    def files(self) -> list[str]:
        listed = (
            listing.working_files(self.root, self.progress)
            if self.live
            else listing.all_files(self.root)
        )
        patterns = [*_docker_ignores(self.root), *self.exclude] if self.live else self.exclude
        kept = (path for path in listed if not _is_clutter(path))
        return sorted(
            listing.ignore_spec(patterns).match_files(kept, negate=True) if patterns else kept
        )

    @cached_property
    def digest(self) -> str:
        return storage.digest([(name, describe(self.root / name)) for name in self.files])

    def patched(self, patches: Sequence[Path]) -> Tree:
        """A patched copy. The original is never written to."""
        if not patches:
            return self

        def fill(folder: Path) -> None:
            for name in sorted(
                listing.folders_of(self.files)
            ):  # before any link is there to be taken for one
                storage.make_folder(folder / name)
            for name in self.files:
                shutil.copy(self.root / name, folder / name, follow_symlinks=False)
            for patch in patches:
                done = git.apply(patch, folder)
                if done.status:
                    message = f"{patch.name} does not apply to {self.origin}:\n{done.last_words()}"
                    raise InputError(
                        message, "Rebase the patch, or pin the revision that it was made for."
                    )

        for patch in patches:
            if not patch.is_file():
                raise InputError(
                    f"the patch {patch} does not exist", "Correct its path in the recipe."
                )
        key = storage.digest(self.digest, [storage.file_digest(patch) for patch in patches])
        return replace(self, root=storage.cached_folder("patched", key, fill), live=False)

    def as_archive(self) -> Path:
        """One reproducible tar file, which is far cheaper to hand to an engine than thousands of files."""

        def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
            member.uid, member.gid, member.uname, member.gname, member.mtime = (
                0,
                0,
                "",
                "",
                _FIXED_TIME,
            )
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
    return (
        f"link {os.readlink(path)}"
        if stat.S_ISLNK(mode)
        else f"{mode & 0o100} {storage.file_digest(path)}"
    )


def _is_clutter(path: str) -> bool:
    return any(
        part in listing.NEVER_LISTED or part.endswith((".egg-info", ".pyc"))
        for part in path.split("/")
    )


def _docker_ignores(root: Path) -> Iterator[str]:
    file = root / ".dockerignore"
    for line in map(str.strip, read_text(file).splitlines() if file.is_file() else ()):
        if line and not line.startswith(
            "#"
        ):  # unlike git's, Docker's patterns all start at the top
            yield "!" * line.startswith("!") + "/" + line.lstrip("!").removeprefix("./").lstrip("/")
