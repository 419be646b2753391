"""pip's requirements format: requirements, -r, -c, -e and options, with comments and continuation lines."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement

from rocmimg.errors import InputError
from rocmimg.system.textfiles import inside, plain_spaces, read_text

MAX_DEPTH = 32
_COMMENT = re.compile(r"(^|\s+)#.*")
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[=\s]*(.*)", re.DOTALL)
_KINDS = {
    "-r": "include",
    "--requirement": "include",
    "-c": "constraints",
    "--constraint": "constraints",
}
_KINDS |= dict.fromkeys(
    ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--no-index", "--pre"), "index"
)
_KINDS |= dict.fromkeys(
    ("--trusted-host", "--no-binary", "--only-binary", "--prefer-binary"), "index"
)
_KINDS |= dict.fromkeys(("--require-hashes", "--use-feature"), "index")


@dataclass(frozen=True)
class Line:
    #: As it is written, continuation lines and comment included.
    text: str
    #: blank, requirement, path, include, constraints or index.
    kind: str
    requirement: Requirement | None = None
    #: The path or option.
    value: str = ""
    comment: str = ""


def parse_requirement(text: str, place: str) -> Requirement:
    try:
        return Requirement(plain_spaces(text).strip())
    except InvalidRequirement as error:
        message = f"{place}: {text.strip()!r} is not a requirement ({str(error).splitlines()[0]})"
        raise InputError(message, "Write it as pip would take it, such as name>=1.0.") from None


def read_lines(path: Path) -> list[Line]:
    return [
        _parse(text, f"{path}, line {number}") for number, text in _logical_lines(read_text(path))
    ]


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    pending: list[str] = []
    for number, line in enumerate([*text.removesuffix("\n").split("\n"), None] if text else [], 1):
        pending += [line] if line is not None else []
        if pending and (line is None or not line.rstrip().endswith("\\") or _COMMENT.search(line)):
            yield number - len(pending) + (line is not None), "\n".join(pending)
            pending = []


def _parse(text: str, place: str) -> Line:
    joined = plain_spaces(re.sub(r"\\[ \t]*(\n|$)", "", text))
    comment = match[0] if (match := _COMMENT.search(joined)) else ""
    content = joined.removesuffix(comment).strip()
    if not content:
        return Line(text, "blank")
    if option := _OPTION.fullmatch(content):
        if option[1] in _KINDS:
            return Line(
                text,
                _KINDS[option[1]],
                value=content if _KINDS[option[1]] == "index" else _unquoted(option[2]),
            )
        if option[1] not in ("-e", "--editable"):
            raise InputError(
                f"{place}: unknown option {option[1]}", "Remove it, or correct its spelling."
            )
        content = _unquoted(option[2])
    content = re.split(r"\s+--(?:hash|config-settings|global-option)\b", content)[0]
    if re.match(r"[\w+]+://", content) and not content.startswith("file:"):
        content = _named(content, place)
    elif re.match(r"[./]|file:|[\w.-]+[/\\]|\S+\.(whl|tar\.gz|zip)$", content) or (
        option and "@" not in content
    ):
        return Line(text, "path", value=content.replace("\\", "/"))
    return Line(text, "requirement", parse_requirement(content, place), comment=comment)


def _unquoted(text: str) -> str:
    return shlex.split(text)[0] if re.fullmatch(r"\"[^\"]+\"|'[^']+'", text) else text


def _named(content: str, place: str) -> str:
    url, _, marker = content.partition("; ")
    parts = urlsplit(url.strip())
    file = unquote(parts.path).rpartition("/")[2]
    name = parse_qs(parts.fragment).get(
        "egg", [file.partition("-")[0] if file.endswith(".whl") else ""]
    )[0]
    if not name:
        raise InputError(
            f"{place}: an address needs a package name", "Write it as `name @ address`."
        )
    return f"{name} @ {url.strip()}" + (f" ; {marker}" if marker else "")


def walk(path: Path, root: Path) -> Iterator[tuple[Path, list[Line], bool]]:
    """A file and all that it includes, each once, and whether it was reached through -c."""
    seen: set[tuple[Path, bool]] = set()

    def visit(
        file: Path, constraining: bool, parents: tuple[Path, ...]
    ) -> Iterator[tuple[Path, list[Line], bool]]:
        if file in parents or len(parents) >= MAX_DEPTH:
            chain = " -> ".join(step.name for step in (*parents, file))
            raise InputError(
                f"requirements files include each other, or over {MAX_DEPTH} deep: {chain}",
                "Remove one -r.",
            )
        if (file, constraining) in seen:
            return
        seen.add((file, constraining))
        lines = read_lines(file)
        yield file, lines, constraining
        for line in lines:
            if line.kind in ("include", "constraints"):
                if "://" in line.value:
                    raise InputError(
                        f"{file} includes an address, which cannot be locked",
                        "Copy that file into the project.",
                    )
                included = inside(file.parent / line.value.replace("\\", "/"), root)
                yield from visit(
                    included, constraining or line.kind == "constraints", (*parents, file)
                )

    return visit(inside(path, root), False, ())
