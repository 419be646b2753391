"""Our cache folder, and writes that either finish or leave things as they were."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from rocmimg.errors import InputError
from rocmimg.probe.fingerprints import sha256

#: Everything is under this folder, so clearing the cache spares whatever else shares its root.
LAYOUT = "rocmimg-v1"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rocmimg")
    return Path(os.environ.get("ROCMIMG_CACHE_DIR") or default).absolute()


def cache_dir(name: str) -> Path:
    folder = cache_root() / LAYOUT / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_sizes() -> dict[str, int]:
    return {
        folder.name: sum(
            os.lstat(f"{parent}/{name}").st_size
            for parent, _, names in os.walk(folder)
            for name in names
        )
        for folder in sorted((cache_root() / LAYOUT).glob("*"))
    }


def clear_cache() -> None:
    if (cache_root() / LAYOUT).exists():
        shutil.rmtree(cache_root() / LAYOUT)


def digest(*values: Any) -> str:
    """A stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's contents."""
    return sha256(str(path))


def make_folder(path: Path) -> None:
    """Make a folder that any user of an image can read, whatever the umask. A link in its place is an error."""
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        mode = 0
    if not stat.S_ISDIR(mode):
        path.mkdir()
    if stat.S_IMODE(mode) != 0o755:
        path.chmod(0o755)


def is_stream(path: Path) -> bool:
    """Whether this is a device or a pipe, such as /dev/stdout, which must be written to rather than replaced."""
    names_a_descriptor = path.parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
    return path.exists() and (names_a_descriptor or path.is_char_device() or path.is_fifo())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if the block ends well. A link is replaced, and not followed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:80]}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with path.open("ab") if is_stream(path) else replacing(path) as file:
        file.write(text.encode())


def append_text(path: Path, text: str) -> None:
    if path.is_symlink() and not is_stream(path):
        raise InputError(
            f"{path} is a link, and nothing is written through a link", "Name the file itself."
        )
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def _entry(kind: str, name: str) -> Path:
    """The path of a cache entry. Entries are deleted and written over, so none may lie outside its folder."""
    if name in ("", ".", "..") or "/" in name:
        raise InputError(
            f"{name!r} cannot name an entry of the cache",
            "Check the recipe and the lock for that text.",
        )
    return cache_dir(kind) / name


def cached_json(kind: str, key: str, compute: Callable[[], Any]) -> Any:
    """An entry carries its own hash, so a damaged one is computed again rather than believed."""
    path = _entry(kind, f"{key}.json")
    with locked(path):  # whoever comes second waits for the first one's answer
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            entry = json.loads(path.read_bytes())
            if entry["digest"] == digest(entry["value"]):
                return entry["value"]
        value = compute()
        write_text(path, json.dumps({"digest": digest(value), "value": value}))
    return value


def cached_folder(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """A folder that is filled once. It is filled again if a file has since been added, lost or written to."""
    folder = _entry(kind, key)
    seal = folder.with_name(f"{key}.contents")
    with locked(folder):
        if not (folder.is_dir() and seal.exists() and seal.read_bytes() == _listing(folder)):
            seal.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            seal.write_bytes(_listing(folder))
    return folder


def _listing(folder: Path) -> bytes:
    paths = sorted(
        os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names
    )
    return digest(
        [(path, (status := os.lstat(path)).st_size, status.st_mtime_ns) for path in paths]
    ).encode()


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder on the cache's disk, since /tmp is often small."""
    with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as folder:
        yield Path(folder)


@contextlib.contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[IO[bytes]]:
    """Wait until no other process or thread is working on `path`."""
    with path.with_name(f"{path.name}.flock").open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield file


def is_sole_holder(lock: IO[bytes]) -> bool:
    """Trade a shared lock for an exclusive one, if nobody else has it."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
