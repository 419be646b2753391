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
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Pasted from web pages, and invisible in an editor.
_ODD_SPACES = str.maketrans({"\u00a0": " ", "\u200b": None, "\ufeff": None})


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """The text, with Unix line ends."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file", "Check the path.")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "Check the path.") from error
    if len(data) > limit:
        raise InputError(
            f"{path} is over the limit of {limit >> 20} MiB", "Check that it is the right file."
        )
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or b"\0" in data:
            raise InputError(f"{path} is not text ({error.reason})", "Save it as UTF-8.") from error
        # Harmless in a comment; anywhere else a guess at the code page could change a path or a value.
        for number, line in enumerate(data.splitlines(), 1):
            if not line.partition(b"#")[0].isascii():
                raise InputError(
                    f"{path}, line {number}: the text is not UTF-8", "Save it as UTF-8."
                ) from error
        text = data.decode("cp1252", "replace")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def plain_spaces(text: str) -> str:
    return text.translate(_ODD_SPACES)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        odd = (
            " The file has typographic quotes or spaces."
            if set(text) & set("\u201c\u201d\u00a0\u200b")
            else ""
        )
        raise InputError(
            f"{path} is not valid TOML: {error}", f"Correct that line.{odd}"
        ) from error


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def inside(path: Path, root: Path) -> Path:
    """`path` with links resolved. A project must not make us read the rest of the machine."""
    resolved = path.resolve()
    if not resolved.is_relative_to(root.resolve()):
        hint = "Move it into the project, or name it in the recipe as a component with `path`."
        raise InputError(f"{path} leads outside the project folder {root}", hint)
    return resolved
