"""Lists the gfx targets in a .hip_fatbin section: a run of clang offload bundles, plain or compressed."""

from __future__ import annotations

import ctypes
import functools
import struct
import zlib
from collections.abc import Callable

Reader = Callable[[int, int], bytes]

PLAIN = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED = b"CCOB"
# A bundle's table of contents comes first, so its code never has to be read or decompressed.
CONTENTS_BYTES = 64 << 10
# zstd yields nothing until it has a whole block, of at most 128 KiB.
COMPRESSED_BYTES = 192 << 10
COMPRESSED_HEADERS = {2: struct.Struct("<6xHI12x"), 3: struct.Struct("<6xHQ16x")}


def bundle_targets(read: Reader, offset: int, size: int) -> set[str] | None:
    """None when any part cannot be read: a partial list would pass for proof that a target is missing."""
    targets: set[str] = set()
    end = offset + size
    while offset < end:
        head = read(offset, min(4096, end - offset))
        if not head:
            return None
        padding = len(head) - len(head.lstrip(b"\0"))
        if padding:
            offset += padding
            continue
        try:
            if head.startswith(COMPRESSED):
                names, length = _compressed(read, offset)
            else:
                names, length = _contents(read(offset, CONTENTS_BYTES))
        except (ValueError, struct.error, zlib.error):
            return None
        targets |= names
        offset += length
    return targets or None


def _contents(data: bytes) -> tuple[set[str], int]:
    if not data.startswith(PLAIN):
        raise ValueError("not a bundle")
    (count,) = struct.unpack_from("<Q", data, len(PLAIN))
    position = len(PLAIN) + 8
    targets, length = set(), position
    for _ in range(count):
        start, size, name_length = struct.unpack_from("<QQQ", data, position)
        position += 24 + name_length
        if position > len(data):
            raise ValueError("truncated bundle")
        name = data[position - name_length : position].decode("ascii")
        length = max(length, position, start + size)
        if size and not name.startswith("host-"):
            # As in hipv4-amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-
            targets.add(
                name.partition("amdhsa-")[2].removeprefix("unknown").lstrip("-").partition(":")[0]
            )
    return targets, length


def _compressed(read: Reader, offset: int) -> tuple[set[str], int]:
    data = read(offset, COMPRESSED_BYTES)
    header = COMPRESSED_HEADERS.get(struct.unpack_from("<H", data, 4)[0])
    if header is None:
        raise ValueError("unknown version of compressed bundle")
    method, length = header.unpack_from(data)
    if length <= header.size:
        raise ValueError("empty compressed bundle")
    payload = data[header.size : length]
    start = (
        zlib.decompressobj().decompress(payload, CONTENTS_BYTES)
        if method == 0
        else _unzstd(payload)
    )
    return _contents(start)[0], length


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("position", ctypes.c_size_t))


@functools.cache
def _libzstd() -> ctypes.CDLL:
    # Python has no zstd before 3.14, but apt and rpm both need this library.
    try:
        library = ctypes.CDLL("libzstd.so.1")
    except OSError as error:
        raise ValueError("no zstd library") from error
    library.ZSTD_createDStream.restype = ctypes.c_void_p
    library.ZSTD_freeDStream.argtypes = [ctypes.c_void_p]
    library.ZSTD_decompressStream.argtypes = [ctypes.c_void_p] * 3
    return library


def _unzstd(payload: bytes) -> bytes:
    """As much of the start as decodes; the caller notices when that is too little."""
    library = _libzstd()
    source, target = (
        ctypes.create_string_buffer(payload, len(payload)),
        ctypes.create_string_buffer(CONTENTS_BYTES),
    )
    written = _Buffer(ctypes.addressof(target), CONTENTS_BYTES, 0)
    stream = library.ZSTD_createDStream()
    try:
        consumed = _Buffer(ctypes.addressof(source), len(payload), 0)
        library.ZSTD_decompressStream(stream, ctypes.addressof(written), ctypes.addressof(consumed))
    finally:
        library.ZSTD_freeDStream(stream)
    return target.raw[: written.position]
