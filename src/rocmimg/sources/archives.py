"""Unpacks archives without letting them reach outside their folder or fill the disk."""

from __future__ import annotations

import io
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from rocmimg.errors import InputError

MAX_BYTES = 20 << 30
MAX_MEMBERS = 1_000_000


def unpack(archive: Path, target: Path, depth: int | None = None) -> None:
    """With `depth`, a tar's files below that many folders are left out."""
    try:
        if tarfile.is_tarfile(archive):
            _unpack_tar(archive, target, depth)
        else:
            _unpack_zip(archive, target)
    except (
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        KeyError,
        FileExistsError,
    ) as error:
        raise InputError(
            f"cannot unpack {archive.name}: {error}", "Give an intact tar or zip archive."
        ) from error


def top_folder(unpacked: Path) -> Path:
    """Archives usually wrap their contents in one folder."""
    entries = [entry for entry in unpacked.iterdir() if entry.name != "__MACOSX"]
    return (
        entries[0]
        if len(entries) == 1 and entries[0].is_dir() and not entries[0].is_symlink()
        else unpacked
    )


def _admit(archive: Path, name: str, count: int, size: int) -> None:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise InputError(
            f"{archive.name} has a member outside its folder: {name}", "Do not use this archive."
        )
    if count > MAX_MEMBERS or size > MAX_BYTES:
        limits = f"{MAX_BYTES >> 30} GiB or {MAX_MEMBERS} files"
        raise InputError(
            f"{archive.name} unpacks to more than {limits}", "Check that it is the right archive."
        )


def _unpack_tar(archive: Path, target: Path, depth: int | None) -> None:
    # By hand, because Debian 12's Python has no extraction filters. Links come last, so nothing is written through one.
    root, size, links = target.resolve(), 0, []
    with tarfile.open(archive) as tar:
        for count, member in enumerate(tar, 1):
            size += member.size
            _admit(archive, member.name, count, size)
            if depth is not None and len(PurePosixPath(member.name).parts) > depth + 1:
                continue
            path = root / member.name
            (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if member.issym():
                links.append((path, member.linkname))
            elif member.isfile() or member.islnk():
                with path.open("wb") as file:
                    shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), file)
                size += path.stat().st_size if member.islnk() else 0
                path.chmod(0o755 if member.mode & 0o100 else 0o644)
    for path, destination in links:
        path.symlink_to(destination)
    for path, destination in links:
        if not Path(os.path.realpath(path)).is_relative_to(root):
            message = f"{archive.name} has a link that leads outside it: {path.relative_to(root)} -> {destination}"
            raise InputError(
                message, "Remove the link, or unpack the archive yourself and give the folder."
            )


def _unpack_zip(archive: Path, target: Path) -> None:
    with zipfile.ZipFile(archive) as bundle:
        members = bundle.infolist()
        size = sum(member.file_size for member in members)
        for member in members:
            _admit(archive, member.filename, len(members), size)
        for member in members:
            path = Path(bundle.extract(member, target))
            if member.external_attr >> 16 & 0o100:
                path.chmod(0o755)
