"""Unpacks archives without letting them reach outside their folder or fill the disk."""

from __future__ import annotations

import io
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from rocmimg.errors import InputError

MAX_BYTES = 20 << 30
MAX_MEMBERS = 1_000_000
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    KeyError,
    FileExistsError,
)


def unpack(archive: Path, target: Path, depth: int | None = None) -> None:
    """Unpack a tar or a zip. With `depth`, a tar's files below that many folders are left out."""
    try:
        if tarfile.is_tarfile(archive):
            _unpack_tar(archive, target, depth)
        else:
            _unpack_zip(archive, target)
    except _DAMAGE as error:
        hint = "Give an intact tar or zip archive."
        raise InputError(f"cannot unpack {archive.name}: {error}", hint) from error


def top_folder(unpacked: Path) -> Path:
    """Return the one folder in which an archive wraps its contents, or else `unpacked` itself."""
    entries = [entry for entry in unpacked.iterdir() if entry.name != "__MACOSX"]
    if len(entries) == 1 and entries[0].is_dir() and not entries[0].is_symlink():
        return entries[0]
    return unpacked


def _require_safe(archive: Path, name: str, count: int, size: int) -> None:
    """Refuse a member that leads outside, or that takes the archive over the limits."""
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        message = f"{archive.name} has a member outside its folder: {name}"
        raise InputError(message, "Do not use this archive.")
    if count > MAX_MEMBERS or size > MAX_BYTES:
        limits = f"{MAX_BYTES >> 30} GiB or {MAX_MEMBERS} files"
        message = f"{archive.name} unpacks to more than {limits}"
        raise InputError(message, "Check that it is the right archive.")


def _unpack_tar(archive: Path, target: Path, depth: int | None) -> None:
    """This is done by hand, because Debian 12's Python has no extraction filters."""
    root = target.resolve()
    size = 0
    links = []
    with tarfile.open(archive) as tar:
        for count, member in enumerate(tar, 1):
            size += member.size
            _require_safe(archive, member.name, count, size)
            if depth is not None and len(PurePosixPath(member.name).parts) > depth + 1:
                continue
            path = root / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.isdir():
                path.mkdir(exist_ok=True)
            elif member.issym():
                links.append((path, member.linkname))
            elif member.isfile() or member.islnk():
                with path.open("wb") as file:
                    shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), file)
                if member.islnk():  # it has no size in the archive, but it becomes a copy
                    size += path.stat().st_size
                path.chmod(0o755 if member.mode & stat.S_IXUSR else 0o644)
    # Links come last, so that nothing is written through one.
    for path, destination in links:
        path.symlink_to(destination)
    for path, destination in links:
        if not Path(os.path.realpath(path)).is_relative_to(root):
            link = f"{path.relative_to(root)} -> {destination}"
            raise InputError(
                f"{archive.name} has a link that leads outside it: {link}",
                "Remove the link, or unpack the archive yourself and give the folder.",
            )


def _unpack_zip(archive: Path, target: Path) -> None:
    with zipfile.ZipFile(archive) as bundle:
        members = bundle.infolist()
        size = sum(member.file_size for member in members)
        for member in members:
            _require_safe(archive, member.filename, len(members), size)
        for member in members:
            path = Path(bundle.extract(member, target))
            unix_mode = member.external_attr >> 16
            if unix_mode & stat.S_IXUSR:
                path.chmod(0o755)
