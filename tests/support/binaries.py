"""Writes small ELF files and offload bundles. The engine tests read ones that clang made."""

import struct
import zlib


def bundle(*targets):
    names = [
        b"host-x86_64-unknown-linux-gnu-",
        *(f"hipv4-amdgcn-amd-amdhsa--{target}".encode() for target in targets),
    ]
    start = 32 + sum(24 + len(name) for name in names)
    entries = b"".join(
        struct.pack("<QQQ", start, 4 * bool(number), len(name)) + name
        for number, name in enumerate(names)
    )
    return b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names)) + entries + b"code"


def compressed(plain, version=3):
    payload = zlib.compress(plain)
    layout = struct.Struct("<4sHHQQQ" if version == 3 else "<4sHHIIQ")
    return layout.pack(b"CCOB", version, 0, layout.size + len(payload), len(plain), 0) + payload


def elf(sections=None, needed=(), machine=62, flags=0):
    strings = b"\0"
    dynamic = b""
    for name in needed:
        dynamic += struct.pack("<QQ", 1, len(strings))
        strings += name.encode() + b"\0"
    contents = {".shstrtab": b"", ".dynstr": strings, ".dynamic": dynamic, **(sections or {})}
    contents[".shstrtab"] = names = b"".join(name.encode() + b"\0" for name in contents)
    body = table = b""
    for name, data in contents.items():
        kind = 6 if name == ".dynamic" else 1
        where = names.index(name.encode() + b"\0")
        table += struct.pack("<II16xQQI20x", where, kind, 64 + len(body), len(data), 1)
        body += data
    header = b"\x7fELF\x02\x01" + struct.pack(
        "<12xH20xQI6xHHH", machine, 64 + len(body), flags, 64, len(contents), 0
    )
    return header + body + table
