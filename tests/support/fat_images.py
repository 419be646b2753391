"""Layers with GPU code for several archs, laid out as ROCm's own images have it."""

import hashlib
import io
import random
import struct
import tarfile
import zlib

import zstandard

from tests.support.binaries import elf

PAGE = 4096
MTIME = 1_700_000_000


def code_of(target):
    """Bytes that do not compress, and that differ for each target."""
    return random.Random(target).randbytes(3000)


def bundle(*targets):
    """With each code object on a page of its own, as hipcc writes it."""
    table = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(targets) + 1)
    host = b"host-x86_64-unknown-linux-gnu-"
    table += struct.pack("<QQQ", PAGE, 0, len(host)) + host
    for number, target in enumerate(targets, start=1):
        triple = "spirv64-amd-amdhsa" if "spirv" in target else "amdgcn-amd-amdhsa"
        name = f"hipv4-{triple}--{target}".encode()
        table += struct.pack("<QQQ", number * PAGE, len(code_of(target)), len(name)) + name
    pages = [table, *map(code_of, targets)]
    return b"".join(page.ljust(PAGE, b"\0") for page in pages[:-1]) + pages[-1]


def compressed(plain, version=3, zstd=True):
    payload = zstandard.compress(plain) if zstd else zlib.compress(plain)
    header = struct.Struct("<4sHHQQ8s" if version == 3 else "<4sHHII8s")
    sizes = (header.size + len(payload), len(plain))
    return header.pack(b"CCOB", version, zstd, *sizes, hashlib.md5(plain).digest()) + payload


def library(*bundles):
    padded = [data + bytes(-len(data) % PAGE) for data in bundles]
    return elf({".hip_fatbin": b"".join(padded), ".text": b"host code"})


def installed(site, name, files, version="1.0"):
    """The files of an installed wheel."""
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = files | {f"{info}/METADATA": metadata.encode()}
    record = "".join(f"{path},sha256=old,1\r\n" for path in files) + f"{info}/RECORD,,\r\n"
    files[f"{info}/RECORD"] = record.encode()
    return {f"{site}/{path}": data for path, data in files.items()}


def entry(data=b"", **fields):
    """A member with other fields than the usual ones, such as `type` or `uid`."""
    return data, fields


def hard_link(target):
    return entry(type=tarfile.LNKTYPE, linkname=target)


def symlink(target):
    return entry(type=tarfile.SYMTYPE, linkname=target)


def folder(**fields):
    return entry(**{"type": tarfile.DIRTYPE, "mode": 0o755} | fields)


def layer(members):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as tar:
        for name, value in members.items():
            data, fields = value if isinstance(value, tuple) else (value, {})
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.mtime = MTIME
            for field, setting in fields.items():
                setattr(member, field, setting)
            tar.addfile(member, io.BytesIO(data))
    return output.getvalue()
