"""The one place that starts other programs."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
import selectors
import shlex
import signal
import struct
import subprocess
import tempfile
import termios
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rocmimg.errors import ServiceError, SilenceError
from rocmimg.secrets import redact

Command = Sequence[str | Path]
#: Asks a child to end, without waiting for it.
Stop = Callable[["subprocess.Popen[bytes]"], None]

SECONDS_TO_CLEAN_UP = 30
_PAUSE_SECONDS = 0.2
_LINES_REMEMBERED = 1000
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_log = logging.getLogger(__name__)
_running: dict[subprocess.Popen[bytes], tuple[threading.Thread, Stop]] = {}
_interrupted: set[subprocess.Popen[bytes]] = set()
_stopping: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@dataclass(frozen=True)
class Completed:
    status: int
    stdout: str
    #: With credentials hidden, ready to be shown.
    stderr: str

    def last_words(self, lines: int = 15) -> str:
        return "\n".join((self.stderr.strip() or redact(self.stdout).strip()).splitlines()[-lines:])


def press_ctrl_c(child: subprocess.Popen[bytes]) -> None:
    _signal(child, signal.SIGINT)


def run(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
) -> Completed:
    """Run to the end and capture the output. The caller judges the status."""
    with _started(
        command, env, cwd, stdin, stdout or subprocess.PIPE, subprocess.PIPE, press_ctrl_c
    ) as child:
        output, errors = child.communicate()
    return Completed(
        child.returncode, os.fsdecode(output or b""), redact(errors.decode("utf-8", "replace"))
    )


def stream(
    command: Command,
    on_line: Callable[[str], None],
    *,
    env: Mapping[str, str] | None = None,
    stop: Stop = press_ctrl_c,
) -> int:
    """Hand over each line of both outputs as it comes, and return the status."""
    with _started(command, env, None, None, subprocess.PIPE, subprocess.STDOUT, stop) as child:
        assert child.stdout
        for line in child.stdout:
            on_line(redact(line.decode("utf-8", "replace").rstrip()))
        return child.wait()


def watch(
    command: Command,
    on_line: Callable[[str], None],
    *,
    silence: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    as_terminal: bool = False,
) -> Completed:
    """Run a program that reports its progress, and stop it if it says nothing new for `silence` seconds.

    `on_line` gets its standard error. With `as_terminal` the program believes that both its outputs are a terminal,
    for those that report progress nowhere else, and `on_line` gets both.
    """
    recent: deque[str] = deque(maxlen=_LINES_REMEMBERED)
    reader, writer = _open_terminal() if as_terminal else os.pipe()
    with (
        open(reader, "rb", 0) as said,
        open(writer, "wb", 0) as theirs,
        tempfile.TemporaryFile() as output,
    ):
        with _started(
            command, env, cwd, None, writer if as_terminal else output, writer, press_ctrl_c
        ) as child:
            theirs.close()
            deadline = time.monotonic() + silence
            for line in _lines_and_pauses(said, child):
                if (
                    line and line not in recent
                ):  # a progress bar that is only drawn again is no progress
                    recent.append(line)
                    on_line(line)
                    deadline = time.monotonic() + silence
                elif time.monotonic() > deadline:
                    raise SilenceError(Path(command[0]).name, silence)
            child.wait()
        output.seek(0)
        return Completed(child.returncode, os.fsdecode(output.read()), "\n".join(recent))


def _open_terminal() -> tuple[int, int]:
    reader, writer = os.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 500, 160, 0, 0))  # rows and columns
    return reader, writer


def _lines_and_pauses(output: IO[bytes], child: subprocess.Popen[bytes]) -> Iterator[str]:
    """The child's lines as plain text, and an empty one for each short pause, until the child ends."""
    unfinished, is_open = b"", True
    with selectors.DefaultSelector() as selector:
        selector.register(output, selectors.EVENT_READ)
        while is_open:
            if not selector.select(_PAUSE_SECONDS):
                is_open = (
                    child.poll() is None
                )  # ssh may leave a process behind that keeps the output open
                yield ""
                continue
            try:
                data = output.read(1 << 16)
            except OSError:  # how a terminal says that it was closed
                data = b""
            is_open = bool(data)
            *lines, unfinished = re.split(rb"[\r\n]", unfinished + data)
            yield from map(_plain, lines)
    yield _plain(unfinished)
    while child.poll() is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_PAUSE_SECONDS)
        yield ""


def _plain(line: bytes) -> str:
    return redact(_ESCAPE_SEQUENCE.sub("", line.decode("utf-8", "replace")).strip())


@contextlib.contextmanager
def thread_pool(size: int) -> Iterator[ThreadPoolExecutor]:
    """Passes Ctrl-C on to its threads, whose `run` or `stream` then raises KeyboardInterrupt."""
    with ThreadPoolExecutor(size) as pool:
        try:
            yield pool
        except KeyboardInterrupt:
            closing = threading.Thread(target=pool.shutdown, kwargs={"cancel_futures": True})
            closing.start()
            while closing.is_alive():
                _interrupt_other_threads()
                closing.join(0.1)
            raise


def _interrupt_other_threads() -> None:
    for child, (thread, stop) in list(_running.items()):
        if thread is not threading.current_thread() and thread not in _stopping:
            _stopping.add(thread)  # what it starts from now on is its clean-up
            _interrupted.add(child)
            stop(child)


def _signal(child: subprocess.Popen[bytes], number: int) -> None:
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, number)


@contextlib.contextmanager
def _started(
    command: Command,
    env: Mapping[str, str] | None,
    cwd: Path | None,
    stdin: IO[bytes] | None,
    stdout: IO[bytes] | int,
    stderr: int,
    stop: Stop,
) -> Iterator[subprocess.Popen[bytes]]:
    arguments = [str(part) for part in command]
    _log.debug("$ %s", redact(shlex.join(arguments)))
    try:
        # A session of its own, so that it gets exactly one Ctrl-C: a second makes engines skip their clean-up.
        child = subprocess.Popen(
            arguments,
            env=env,
            cwd=cwd,
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    except OSError as error:
        raise ServiceError(
            f"cannot run {arguments[0]}: {error.strerror}", "Install it, or put it on PATH."
        ) from error
    _running[child] = (threading.current_thread(), stop)
    try:
        with child:
            try:
                yield child
            except BaseException:
                stop(child)
                try:
                    child.communicate(timeout=SECONDS_TO_CLEAN_UP)
                except (subprocess.TimeoutExpired, ValueError):
                    _signal(child, signal.SIGKILL)
                raise
    finally:
        del _running[child]
    if child in _interrupted:
        _interrupted.remove(child)
        raise KeyboardInterrupt
