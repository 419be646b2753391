"""A range of bytes in an open file. Slimming reads and writes through these, a chunk at a time."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from rocmimg.errors import ServiceError
from rocmimg.system import process

CHUNK_BYTES = 1 << 20


class Span(NamedTuple):
    """`size` bytes, from `start` on, of the file with that descriptor."""

    descriptor: int
    start: int
    size: int

    @classmethod
    def of_file(cls, file: IO[bytes]) -> Span:
        """Return all that a file holds now."""
        file.flush()
        return cls(file.fileno(), 0, os.fstat(file.fileno()).st_size)

    @property
    def end(self) -> int:
        """The offset of the first byte after it."""
        return self.start + self.size

    def part(self, offset: int, size: int) -> Span:
        """Return a part of it. Raises `ValueError` if that reaches outside."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise ValueError("a part lies outside the file")
        return Span(self.descriptor, self.start + offset, size)

    def read(self, offset: int, size: int) -> bytes:
        """Return some of its bytes, or fewer at its end."""
        size = min(size, self.size - offset)
        if size <= 0:
            return b""
        return os.pread(self.descriptor, size, self.start + offset)

    def chunks(self) -> Iterator[bytes]:
        """Yield all its bytes."""
        offset = 0
        while offset < self.size:
            process.raise_if_interrupted()
            chunk = self.read(offset, CHUNK_BYTES)
            if not chunk:
                raise ServiceError("the engine's copy of the image is cut short", "Try again.")
            offset += len(chunk)
            yield chunk

    def sha256(self) -> str:
        """Return the hash of its bytes, in hexadecimal."""
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def overwrite(self, chunks: Iterable[bytes] = ()) -> None:
        """Write these bytes at its start, and zeros over the rest of it."""
        position = self.start
        for chunk in chunks:
            assert position + len(chunk) <= self.end
            position = self._write_at(position, chunk)
        while position < self.end:
            position = self._write_at(position, bytes(min(CHUNK_BYTES, self.end - position)))

    def _write_at(self, position: int, data: bytes) -> int:
        while data:
            written = os.pwrite(self.descriptor, data, position)
            position += written
            data = data[written:]
        return position


def append(file: IO[bytes], chunks: Iterable[bytes]) -> Span:
    """Add bytes to the end of a file, and return where they are."""
    start = file.seek(0, os.SEEK_END)
    file.writelines(chunks)
    file.flush()
    return Span(file.fileno(), start, file.tell() - start)
