"""Reads users' text files as editors and shells really save them."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path
from typing import Any

from rocmimg.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 4 << 20
# UTF-32 first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Pasted from web pages, and invisible in an editor.
_ODD_SPACES = str.maketrans({"\u00a0": " ", "\u200b": None, "\ufeff": None})
# Curly quotes and odd spaces, which are a likely reason for invalid TOML.
_TYPOGRAPHIC = frozenset("\u201c\u201d\u00a0\u200b")


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """Return a file's text with Unix line ends. Refuse a file of more than `limit` bytes."""
    text = _decode(_read_bytes(path, limit), path)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file", "Check the path.")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "Check the path.") from error
    if len(data) > limit:
        message = f"{path} is over the limit of {limit >> 20} MiB"
        raise InputError(message, "Check that it is the right file.")
    return data


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark shows itself by the zero byte of its first ASCII character.
    if data[:1] == b"\0":
        return "utf-16-be"
    if data[1:2] == b"\0":
        return "utf-16-le"
    return "utf-8"


def _decode(data: bytes, path: Path) -> str:
    encoding = _encoding_of(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        hint = "Save it as UTF-8."
        if encoding != "utf-8" or b"\0" in data:
            raise InputError(f"{path} is not text ({error.reason})", hint) from error
        # A guess at the code page is harmless in a comment. Elsewhere it could change a value.
        for number, line in enumerate(data.splitlines(), 1):
            before_comment = line.partition(b"#")[0]
            if not before_comment.isascii():
                raise InputError(f"{path}, line {number}: the text is not UTF-8", hint) from error
        return data.decode("cp1252", "replace")


def plain_spaces(text: str) -> str:
    """Turn non-breaking spaces into ordinary ones, and remove those of zero width."""
    return text.translate(_ODD_SPACES)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Parse TOML. `path` only names the file in a message."""
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "Correct that line."
        if not _TYPOGRAPHIC.isdisjoint(text):
            hint += " The file has typographic quotes or spaces."
        raise InputError(f"{path} is not valid TOML: {error}", hint) from error


def read_toml(path: Path) -> dict[str, Any]:
    """Read and parse a TOML file."""
    return parse_toml(read_text(path), path)


def resolve_inside(path: Path, root: Path) -> Path:
    """Return `path` with links resolved, and refuse it if it leads out of `root`.

    A project must not make us read the rest of the machine.
    """
    resolved = path.resolve()
    if not resolved.is_relative_to(root.resolve()):
        hint = "Move it into the project, or name it in the recipe as a component with `path`."
        raise InputError(f"{path} leads outside the project folder {root}", hint)
    return resolved
