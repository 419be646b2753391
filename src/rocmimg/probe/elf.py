"""Reads what an ELF file says about GPUs, from its headers alone and without loading it."""

from __future__ import annotations

import os
import struct
from dataclasses import dataclass, field

from .bundles import Reader, bundle_targets

EM_AMDGPU = 224
SHT_DYNAMIC = 6
SHT_NOBITS = 8
DT_NEEDED = 1
MAX_TABLE_BYTES = 16 << 20


@dataclass
class Elf:
    needed: list[str] = field(default_factory=list)
    sections: set[str] = field(default_factory=set)
    #: The target's number, when the file is itself GPU code.
    amdgpu_machine: int | None = None
    #: Targets of the bundled GPU code; None when there is some that could not be read.
    targets: set[str] | None = field(default_factory=set)


def read_elf(path: str) -> Elf | None:
    """None for anything but a readable 64-bit little-endian ELF file. A damaged one gives what could be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        length = os.fstat(descriptor).st_size

        def read(offset: int, size: int) -> bytes:
            return (
                os.pread(descriptor, min(size, MAX_TABLE_BYTES), offset) if offset < length else b""
            )

        return parse_elf(read)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def parse_elf(read: Reader) -> Elf | None:
    header = read(0, 64)
    if len(header) < 64 or header[:6] != b"\x7fELF\x02\x01":
        return None
    machine, table_offset, flags, entry_size, count, names_index = struct.unpack(
        "<18xH20xQI6xHHH", header
    )
    if machine == EM_AMDGPU:
        return Elf(amdgpu_machine=flags & 0xFF)
    elf = Elf()
    table = read(table_offset, count * 64)
    if entry_size != 64 or len(table) != count * 64 or names_index >= count:
        return elf
    sections = list(struct.iter_unpack("<II16xQQI20x", table))
    names = read(*sections[names_index][2:4])
    for name_offset, kind, offset, size, link in sections:
        name = _string(names[name_offset : name_offset + 256])
        if name in elf.sections:
            continue
        elf.sections.add(name)
        if name == ".hip_fatbin":
            # Pip-installed ROCm empties the section and keeps the code in separate device packages.
            elf.targets = None if kind == SHT_NOBITS else bundle_targets(read, offset, size)
        elif kind == SHT_DYNAMIC and link < count and not elf.needed:
            entries = read(offset, min(size, 1 << 16))
            for tag, value in struct.iter_unpack("<QQ", entries[: len(entries) // 16 * 16]):
                if tag == DT_NEEDED:
                    elf.needed.append(_string(read(sections[link][2] + value, 256)))
    return elf


def _string(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("ascii", "replace")
