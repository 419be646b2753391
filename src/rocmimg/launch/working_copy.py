"""A folder that follows a checkout, and also holds the files that the image's build generated.

The checkout itself is not mounted: an engine would have to create a file in it for each generated
one to be mounted over. So its files are copied, as a build would copy them, and again as they
change.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rocmimg.engine import Engine
from rocmimg.errors import InputError
from rocmimg.image.model import Image
from rocmimg.image.source_record import SourceRecord
from rocmimg.sources.listing import all_files, folders_of
from rocmimg.sources.tree import Tree, file_identity
from rocmimg.system import storage

#: What tells, without reading a file, that it has changed.
Stamp = list[int]


def stamp_of(path: Path) -> Stamp | None:
    """Return a file's stamp, or None if it is gone."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def generated_files(engine: Engine, image: Image, record: SourceRecord) -> Path:
    """Return a folder with what the build added to the source or changed in it."""

    def fill(folder: Path) -> None:
        with storage.scratch() as scratch:
            archive = scratch / "source.tar"
            if not engine.save_folder(f"sha256:{image.id}", record.root, archive):
                hint = "Run it without --mount-source."
                raise InputError(f"the image has no source in {record.root} to mount over", hint)
            _unpack_changes(archive, folder, record.files)

    return storage.cached_folder("generated", image.id, fill)


def _unpack_changes(archive: Path, folder: Path, originals: Mapping[str, str]) -> None:
    links = []
    with tarfile.open(archive) as tar:
        for member in tar:
            parts = PurePosixPath(member.name).parts[1:]  # the first is the source's own folder
            if member.isdir() or ".." in parts or "__pycache__" in parts:
                continue
            name = "/".join(parts)
            if member.issym():
                links.append((name, member.linkname))
            elif contents := tar.extractfile(member):
                path = folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(contents, file)
                path.chmod(0o755 if member.mode & stat.S_IXUSR else 0o644)
                if file_identity(path) == originals.get(name):
                    path.unlink()
    for name, destination in links:  # last, so that nothing is written through one
        if originals.get(name) != f"link {destination}":
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(destination)


@dataclass(frozen=True)
class WorkingCopy:
    """One checkout, as the containers of one image see it."""

    checkout: Path
    record: SourceRecord
    #: What `generated_files` returned.
    generated: Path
    #: Holds `project`, and what was copied there.
    folder: Path

    @property
    def project(self) -> Path:
        """The folder that is mounted in the place of the image's source."""
        return self.folder / "project"

    def sources(self) -> dict[str, Path]:
        """Return the file that belongs at each path now."""
        record = self.record
        tree = Tree(self.checkout, "", live=True, exclude=record.exclude, include=record.include)
        files = {name: self.checkout / name for name in tree.files}
        for name in all_files(self.generated):
            # What the build made of a file, such as a pruned manifest, holds until it is edited.
            if name not in record.files or not self.has_changed(name):
                files[name] = self.generated / name
        return files

    def has_changed(self, name: str) -> bool:
        """Say whether the checkout's file is not the one that the image was built from."""
        path = self.checkout / name
        identity = file_identity(path) if path.is_file() or path.is_symlink() else None
        return identity != self.record.files.get(name)

    def update(self, sources: Mapping[str, Path], *, restore: bool) -> None:
        """Copy what has changed, and remove what has gone. What a container added stays.

        With `restore`, a copy that a container has written to is made again too.
        """
        notes = self.folder / "copied.json"
        self.project.mkdir(parents=True, exist_ok=True)
        with storage.locked(notes):
            earlier: dict[str, list[Stamp | None]] = {}
            with contextlib.suppress(FileNotFoundError):
                earlier = json.loads(notes.read_bytes())
            gone = earlier.keys() - sources.keys()
            for name in sorted(folders_of([*sources, *gone])):  # parents sort first
                _make_folder(self.project / name)
            self._remove(gone, still_needed=folders_of(sources))

            copied = {}
            for name, source in sources.items():
                target = self.project / name
                now = [stamp_of(source), stamp_of(target)]
                before = earlier.get(name, [None, None])
                if now[0] != before[0] or (restore and now[1] != before[1]):
                    _copy(source, target)
                    before = [now[0], stamp_of(target)]
                copied[name] = before
            if copied != earlier:
                storage.write_text(notes, json.dumps(copied))

    def _remove(self, names: set[str], still_needed: set[str]) -> None:
        for name in names - still_needed:
            _discard(self.project / name)
        # An empty folder would still import, as a namespace package.
        for name in sorted(folders_of(names) - still_needed, reverse=True):
            shutil.rmtree(self.project / name / "__pycache__", ignore_errors=True)
            if not any((self.project / name).iterdir()):
                (self.project / name).rmdir()


def _make_folder(path: Path) -> None:
    """No link is followed, since one may lead into the checkout."""
    if path.is_symlink() or path.is_file():
        path.unlink()
    path.mkdir(exist_ok=True)


def _discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    _forget_bytecode(path)


def _copy(source: Path, target: Path) -> None:
    """A running program sees the old file or the new one, and never a part."""
    partial = target.with_name(".rocmimg-partial")
    partial.unlink(missing_ok=True)
    shutil.copy(source, partial, follow_symlinks=False)
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    os.replace(partial, target)
    _forget_bytecode(target)


def _forget_bytecode(path: Path) -> None:
    """Python would miss an edit that keeps a file's size and comes within the same second."""
    cache = path.with_name("__pycache__")
    if path.suffix == ".py" and cache.is_dir() and not cache.is_symlink():
        for file in cache.iterdir():
            if file.name.startswith(f"{path.stem}."):
                file.unlink(missing_ok=True)
