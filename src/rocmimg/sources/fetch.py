"""Brings a source to this machine, once, and pins whatever floats."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rocmimg.errors import InputError, RefusedError
from rocmimg.probe.fingerprints import sha256
from rocmimg.progress import Progress
from rocmimg.recipe.model import Source
from rocmimg.secrets import without_credentials
from rocmimg.sources import archives, git
from rocmimg.sources.tree import Tree
from rocmimg.system import storage
from rocmimg.system.downloads import download
from rocmimg.system.index_settings import HostSettings

#: Given a requirement, an index or None, and a hash or None, returns a file's address and hash.
Locate = Callable[[str, str | None, str | None], tuple[str, str | None]]


@dataclass
class Fetcher:
    settings: HostSettings
    progress: Progress
    #: Commits and hashes that a lock has fixed.
    locked: Mapping[str, str] = field(default_factory=dict)
    #: Those that this run used, for the next lock.
    pins: dict[str, str] = field(default_factory=dict)

    def fetch(self, source: Source, locate: Locate) -> Tree | Path:
        """A tree for a folder or a repository; the file itself for an archive or a wheel."""
        if not source.pypi:
            return self.fetch_address(source)
        requirement, index = source.pypi, getattr(source, "index", None)
        key = f"{requirement} from {without_credentials(index)}" if index else requirement
        return self._pinned_file(key, None, lambda digest: locate(requirement, index, digest))

    def fetch_address(self, source: Source) -> Tree | Path:
        if source.git:
            return self._git(source.git, source.rev or "HEAD", source.submodules)
        if url := source.url:
            return self._pinned_file(
                without_credentials(url), source.sha256, lambda digest: (url, digest)
            )
        path = Path(str(source.path))
        if not path.exists():
            raise InputError(
                f"the source {path} does not exist",
                "Correct `path`, which is relative to the recipe.",
            )
        if not path.is_dir():
            return path
        return Tree(
            path,
            str(path),
            live=True,
            describe=lambda: git.described_version(path),
            progress=self.progress,
        )

    def commit(self, url: str, rev: str) -> str:
        key = f"{without_credentials(url)}@{rev}"
        self.pins[key] = (
            self.pins.get(key)
            or self.locked.get(key)
            or git.Remote(url, self.progress).resolve(rev)
        )
        return self.pins[key]

    def _pinned_file(
        self, key: str, declared: str | None, find: Callable[[str | None], tuple[str, str | None]]
    ) -> Path:
        digest = declared or self.pins.get(key) or self.locked.get(key)
        file = self.file(digest, lambda: find(digest))
        self.pins[key] = file.parent.name
        return file

    def file(self, digest: str | None, find: Callable[[], tuple[str, str | None]]) -> Path:
        """A download, kept under its hash. `find` is asked for the address only if the cache cannot answer."""
        if cached := _intact(digest):
            return cached
        url, listed = find()
        wanted = digest or listed
        if cached := _intact(wanted):
            return cached
        name = Path(unquote(urlsplit(url).path)).name or "download"
        self.progress.step(f"Downloading {name}")
        with storage.scratch() as folder:
            with (folder / name).open("wb") as file:
                found = download(url, file, self.settings)
            if wanted and found != wanted:
                message = f"{without_credentials(url)} has SHA-256 {found}, not the pinned {wanted}"
                raise RefusedError(
                    message,
                    "If the new file is the right one, correct `sha256` or run `lock --upgrade`.",
                )
            return (folder / name).replace(storage.cache_dir(f"downloads/{found}") / name)

    def _git(self, url: str, rev: str, submodules: bool) -> Tree:
        remote, commit = git.Remote(url, self.progress), self.commit(url, rev)

        def fill(folder: Path) -> None:
            remote.check_out(commit, submodules, folder)

        root = storage.cached_folder("git", f"{commit}{'-submodules' * submodules}", fill)

        def describe() -> str | None:
            return str(storage.cached_json("versions", commit, lambda: remote.version_of(commit)))

        return Tree(root, without_credentials(url), commit, describe=describe)


def _intact(digest: str | None) -> Path | None:
    files = sorted((storage.cache_dir("downloads") / digest).glob("*")) if digest else []
    return next((file for file in files if sha256(str(file)) == digest), None)


def unpacked(archive: Path, depth: int | None = None) -> Tree:
    key = f"{sha256(str(archive))}-{depth}"
    folder = storage.cached_folder(
        "unpacked", key, lambda target: archives.unpack(archive, target, depth)
    )
    return Tree(archives.top_folder(folder), archive.name)
