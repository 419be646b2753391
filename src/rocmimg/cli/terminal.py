"""Prints. Results go to standard output and progress to standard error; colour only on a terminal."""

from __future__ import annotations

import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from rocmimg.errors import RocmimgError
from rocmimg.progress import Progress
from rocmimg.secrets import redact

if TYPE_CHECKING:
    from rich.status import Status

STATUS_COLOURS = {"passed": "green", "failed": "red", "warning": "yellow", "not-checked": "cyan"}
#: What the current command has printed as JSON.
json_documents: list[Any] = []
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a manifest or an image must not be able to steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], redact(text))


def _styled(text: str, colour: str | None) -> str:
    return click.style(text, fg=colour) if colour and not os.environ.get("NO_COLOR") else text


def say(text: str = "") -> None:
    click.echo(printable(text))


def warn(text: str) -> None:
    click.echo(f"{_styled('warning:', 'yellow')} {printable(text)}", file=sys.stderr)


def show_error(error: RocmimgError, prefix: str = "") -> None:
    if logging := sys.modules.get("logging"):  # with --debug
        logging.getLogger(__name__).debug("", exc_info=error)
    click.echo(f"{_styled('error:', 'red')} {printable(prefix + str(error))}", file=sys.stderr)
    if error.hint:
        click.echo(f"{_styled('next:', 'cyan')} {printable(error.hint)}", file=sys.stderr)


def show_json(value: Any, indent: int | None = 2) -> None:
    import json

    click.echo(json.dumps(value, indent=indent))
    json_documents.append(value)


def as_yaml(value: Any) -> str:
    import yaml

    return yaml.safe_dump(value, sort_keys=False, width=1000)


def show_yaml(value: Any) -> None:
    click.echo(as_yaml(value), nl=False)


def show_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], colours: Mapping[str, str] | None = None
) -> None:
    """The last column wraps on a terminal. Elsewhere a row stays one line, for grep."""
    table = [
        [printable(" ".join(cell.split())) for cell in row]
        for row in ([name.upper() for name in header], *rows)
    ]
    widths = [min(max(len(row[column]) for row in table), 48) for column in range(len(header) - 1)]
    indent = sum(widths) + 2 * len(widths)
    room = shutil.get_terminal_size().columns - indent if sys.stdout.isatty() else 0
    for *cells, last in table:
        start = [
            _styled(cell.ljust(width), (colours or {}).get(cell))
            for cell, width in zip(cells, widths, strict=True)
        ]
        lines = (
            textwrap.wrap(last, room, break_on_hyphens=False, break_long_words=False)
            if room >= 30
            else [last]
        )
        click.echo("  ".join([*start, f"\n{' ' * indent}".join(lines)]).rstrip())


class TerminalProgress(Progress):
    """A line for each step. On a terminal, the engine's latest line also shows under them."""

    def __init__(self, verbose: bool = False, prefix: str = "") -> None:
        self.verbose, self.prefix, self.start = verbose, prefix, time.monotonic()
        self._status: Status | None = None

    def __enter__(self) -> TerminalProgress:
        if sys.stderr.isatty() and not self.verbose and not self.prefix:
            from rich.console import Console

            self._status = Console(stderr=True).status("")
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._status:
            self._status.stop()

    def step(self, text: str) -> None:
        click.echo(
            f"[{time.monotonic() - self.start:5.1f}s] {self.prefix}{printable(text)}",
            file=sys.stderr,
        )

    def output(self, line: str) -> None:
        if self.verbose:
            click.echo(self.prefix + printable(line), file=sys.stderr)
        elif self._status and line:
            from rich.text import Text

            self._status.update(Text(printable(line), "dim", no_wrap=True, overflow="ellipsis"))

    def warn(self, text: str) -> None:
        warn(self.prefix + text)
