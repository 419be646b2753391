"""Takes other archs' code out of clang offload bundles, without moving anything around them.

`probe/bundles.py` reads only their targets, with nothing but the standard library.
"""

from __future__ import annotations

import hashlib
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from rocmimg.probe.bundles import (
    COMPRESSED_MAGIC,
    COMPRESSED_VERSION,
    CONTENTS_BYTES,
    ENTRY_COUNT,
    ENTRY_HEADER,
    PLAIN_MAGIC,
    ZLIB_METHOD,
)
from rocmimg.slim import compression, targets
from rocmimg.slim.spans import Span, append

#: For each version: the magic, the version, the method, the length with this header, the length
#: once decompressed, and the start of the MD5 of that.
_COMPRESSED_HEADERS = {2: struct.Struct("<4sHHII8s"), 3: struct.Struct("<4sHHQQ8s")}
_ZSTD_METHOD = 1
#: The second level is slow, and is tried only if the first does not fit.
_LEVELS = {ZLIB_METHOD: (6, 9), _ZSTD_METHOD: (3, 19)}
#: hipcc starts each code object on a page, and HIP maps it from there.
_PAGE = 4096


class Entry(NamedTuple):
    """One code object of a bundle, or the empty entry for the host."""

    #: Such as hipv4-amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-.
    name: str
    #: From the start of the plain bundle.
    offset: int
    size: int

    def runs_on(self, arch: str) -> bool:
        """Say whether HIP may load it on that arch. It compiles SPIR-V for any."""
        return self.size > 0 and (targets.is_for(self.name, arch) or "spirv" in self.name)


@dataclass(frozen=True)
class Bundle:
    """A bundle, and where it is."""

    span: Span
    entries: list[Entry]
    is_compressed: bool

    def others(self, arch: str) -> list[Entry]:
        """Return the entries that `arch` can do without: none, unless it has code here."""
        if not any(entry.runs_on(arch) for entry in self.entries):
            return []
        return [entry for entry in self.entries if targets.is_for_others(entry.name, arch)]

    def stored_size(self, entry: Entry) -> int:
        """Return the bytes that an entry takes. In a compressed bundle, that is its share."""
        if not self.is_compressed:
            return entry.size
        return self.span.size * entry.size // max(1, sum(other.size for other in self.entries))


class Edit(NamedTuple):
    """New bytes for the start of a span. The rest of it becomes zeros."""

    span: Span
    data: Span | None = None


def find_bundles(section: Span) -> list[Bundle]:
    """Return the bundles of a section. Raises `ValueError` if it holds anything else but zeros."""
    bundles = []
    offset = 0
    while head := section.read(offset, _PAGE):
        if padding := len(head) - len(head.lstrip(b"\0")):
            offset += padding
            continue
        try:
            bundles.append(_read_bundle(section.part(offset, section.size - offset)))
        except (struct.error, *compression.ERRORS) as error:
            raise ValueError(f"a bundle is damaged: {error}") from error
        offset += bundles[-1].span.size
    return bundles


def _read_bundle(rest: Span) -> Bundle:
    start = rest.read(0, CONTENTS_BYTES)
    if not start.startswith(COMPRESSED_MAGIC):
        entries = _read_table(start)
        return Bundle(rest.part(0, _plain_length(entries)), entries, is_compressed=False)
    header = _compressed_header(rest)
    span = rest.part(0, header.unpack_from(start)[3])
    table = b""
    for chunk in compression.decompressed(span.part(header.size, span.size - header.size)):
        table += chunk
        if len(table) >= CONTENTS_BYTES:
            break
    return Bundle(span, _read_table(table), is_compressed=True)


def _compressed_header(span: Span) -> struct.Struct:
    (version,) = COMPRESSED_VERSION.unpack(span.read(0, COMPRESSED_VERSION.size))
    if version not in _COMPRESSED_HEADERS:
        raise ValueError(f"a compressed bundle has the unknown version {version}")
    return _COMPRESSED_HEADERS[version]


def _read_table(data: bytes) -> list[Entry]:
    if not data.startswith(PLAIN_MAGIC):
        raise ValueError("its GPU code is not in clang's bundles")
    (count,) = ENTRY_COUNT.unpack_from(data, len(PLAIN_MAGIC))
    position = len(PLAIN_MAGIC) + ENTRY_COUNT.size
    entries = []
    for _ in range(count):
        offset, size, name_length = ENTRY_HEADER.unpack_from(data, position)
        position += ENTRY_HEADER.size + name_length
        if position > len(data):
            raise ValueError("a bundle's table is cut short")
        entries.append(Entry(data[position - name_length : position].decode("ascii"), offset, size))
    if any(entry.size and entry.offset < position for entry in entries):
        raise ValueError("a bundle's code overlaps its table")
    return entries


def _table(entries: list[Entry]) -> bytes:
    table = PLAIN_MAGIC + ENTRY_COUNT.pack(len(entries))
    for entry in entries:
        table += ENTRY_HEADER.pack(entry.offset, entry.size, len(entry.name)) + entry.name.encode()
    return table


def _plain_length(entries: list[Entry]) -> int:
    return max([len(_table(entries)), *(entry.offset + entry.size for entry in entries)])


def plain_form(bundle: Bundle, spare: IO[bytes]) -> Span:
    """Return a bundle's plain bytes. Those of a compressed one are written over `spare`."""
    if not bundle.is_compressed:
        return bundle.span
    header = _compressed_header(bundle.span)
    *_, size, short_md5 = header.unpack(bundle.span.read(0, header.size))
    spare.truncate(0)
    payload = bundle.span.part(header.size, bundle.span.size - header.size)
    try:
        plain = append(spare, compression.decompressed(payload))
    except compression.ERRORS as error:
        raise ValueError(f"a bundle does not decompress: {error}") from error
    if plain.size != size or _short_md5(plain.chunks()) != short_md5:
        raise ValueError("a compressed bundle does not match its own size and hash")
    return plain


def code_hashes(plain: Span, entries: list[Entry]) -> list[tuple[str, str]]:
    """Return the name and the SHA-256 of each of these entries of a plain bundle."""
    return [(entry.name, plain.part(entry.offset, entry.size).sha256()) for entry in entries]


def edits_to_keep(bundle: Bundle, plain: Span, kept: list[Entry], pending: IO[bytes]) -> list[Edit]:
    """Return what leaves only these entries in a bundle. The new bytes go to `pending`."""
    if bundle.is_compressed:
        return [Edit(bundle.span, _compressed_again(bundle.span, plain, kept, pending))]
    # The kept code stays where it is. The table shrinks, and each gap becomes zeros.
    edits = []
    position = 0
    with_code = sorted((entry.offset, entry.size) for entry in kept if entry.size)
    for offset, size in [*with_code, (plain.size, 0)]:
        if offset > position:
            edits.append(Edit(plain.part(position, offset - position)))
        position = max(position, offset + size)
    edits[0] = Edit(edits[0].span, append(pending, [_table(kept)]))
    return edits


def _compressed_again(old: Span, plain: Span, kept: list[Entry], pending: IO[bytes]) -> Span:
    """Write a compressed bundle of the same version and method, with these entries alone."""
    header = _compressed_header(old)
    magic, version, method, *_ = header.unpack(old.read(0, header.size))
    if method not in _LEVELS:
        raise ValueError(f"a bundle is compressed by the unknown method {method}")
    moved = []
    size = len(_table(kept))
    for entry in kept:
        if entry.offset % _PAGE == 0:
            size += -size % _PAGE
        moved.append(entry._replace(offset=size))
        size += entry.size

    def new_plain() -> Iterator[bytes]:
        yield _table(moved)
        position = len(_table(moved))
        for before, after in zip(kept, moved, strict=True):
            yield bytes(after.offset - position)
            yield from plain.part(before.offset, before.size).chunks()
            position = after.offset + after.size

    for level in _LEVELS[method]:
        if method == ZLIB_METHOD:
            payload = compression.to_zlib(new_plain(), level)
        else:
            payload = compression.to_zstd(new_plain(), level, size)
        new = append(pending, itertools.chain([bytes(header.size)], payload))
        if new.size <= old.size:
            fields = (magic, version, method, new.size, size, _short_md5(new_plain()))
            new.part(0, header.size).overwrite([header.pack(*fields)])
            return new
    raise ValueError("a bundle would be larger when compressed again")


def _short_md5(chunks: Iterator[bytes]) -> bytes:
    digest = hashlib.md5(usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()[:8]
