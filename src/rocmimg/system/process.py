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

#: How long a child that was asked to end may take, before it is killed.
SECONDS_TO_CLEAN_UP = 30
_PAUSE_SECONDS = 0.2
_LINES_REMEMBERED = 1000
_READ_BYTES = 1 << 16
_TERMINAL_ROWS = 500
_TERMINAL_COLUMNS = 160
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LINE_END = re.compile(rb"\n")
#: A progress bar ends its line with a carriage return alone.
_LINE_OR_BAR_END = re.compile(rb"[\r\n]")


@dataclass(frozen=True)
class _Owner:
    """The thread that started a child, and its way to end that child."""

    thread: threading.Thread
    stop: Stop


_log = logging.getLogger(__name__)
_running_children: dict[subprocess.Popen[bytes], _Owner] = {}
#: The children that were stopped because another thread got Ctrl-C.
_interrupted_children: set[subprocess.Popen[bytes]] = set()
#: The threads that have had their Ctrl-C. What they start afterwards is their clean-up.
_interrupted_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_pool_is_stopping = threading.Event()


@dataclass(frozen=True)
class Completed:
    """The exit status and the output of a program that has ended."""

    status: int
    stdout: str
    #: With credentials hidden, ready to be shown.
    stderr: str

    def last_lines(self, lines: int = 15) -> str:
        """Return the last lines of standard error, or of standard output if there are none."""
        text = self.stderr.strip() or redact(self.stdout).strip()
        return "\n".join(text.splitlines()[-lines:])


def press_ctrl_c(child: subprocess.Popen[bytes]) -> None:
    """Interrupt a child and its process group, as Ctrl-C in a terminal would."""
    _signal_group(child, signal.SIGINT)


def run(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
) -> Completed:
    """Run a program to its end and capture the output. The caller judges the status."""
    target = stdout or subprocess.PIPE
    with _started(command, env=env, cwd=cwd, stdin=stdin, stdout=target) as child:
        output, errors = child.communicate()
    error_text = redact(errors.decode("utf-8", "replace"))
    return Completed(child.returncode, os.fsdecode(output or b""), error_text)


def stream(
    command: Command,
    on_line: Callable[[str], None],
    *,
    env: Mapping[str, str] | None = None,
    stop: Stop = press_ctrl_c,
) -> int:
    """Run a program, hand over each line of both its outputs as it comes, and return the status."""
    with _started(command, env=env, stderr=subprocess.STDOUT, stop=stop) as child:
        assert child.stdout
        for line in _lines_and_pauses(child.stdout, child, _LINE_END):
            if line is not None:
                on_line(redact(line.decode("utf-8", "replace").rstrip()))
        return child.wait()


@dataclass
class Feed:
    """A program's standard input, and how the program ended once that is closed."""

    stream: IO[bytes]
    done: Completed | None = None


@contextlib.contextmanager
def feeding(command: Command) -> Iterator[Feed]:
    """Run a program that reads what the block writes. The block ends if the program does."""
    reader, writer = os.pipe()
    with open(reader, "rb") as childs_end, tempfile.TemporaryFile() as output:
        feed = Feed(open(writer, "wb"))  # noqa: SIM115
        with _started(
            command, env=None, stdin=childs_end, stdout=output, stderr=subprocess.STDOUT
        ) as child:
            childs_end.close()
            was_cut_short = False
            try:
                yield feed
                feed.stream.flush()
            except BrokenPipeError:
                was_cut_short = True
            finally:
                with contextlib.suppress(BrokenPipeError):  # what is left has no reader
                    feed.stream.close()
            status = child.wait()
        output.seek(0)
        feed.done = Completed(status or int(was_cut_short), os.fsdecode(output.read()), "")


@contextlib.contextmanager
def reading(command: Command) -> Iterator[Feed]:
    """Run a program whose output the block reads as it comes."""
    with (
        tempfile.TemporaryFile() as errors,
        _started(command, env=None, stderr=errors.fileno()) as child,
    ):
        assert child.stdout
        feed = Feed(child.stdout)
        yield feed
        while child.stdout.read(1 << 20):  # what the block left unread
            pass
        child.wait()
        errors.seek(0)
        feed.done = Completed(
            child.returncode, "", redact(errors.read().decode("utf-8", "replace"))
        )


def watch(
    command: Command,
    on_line: Callable[[str], None],
    *,
    silence: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    as_terminal: bool = False,
) -> Completed:
    """Run a program, and stop it if it says nothing new for `silence` seconds.

    `on_line` gets its standard error. Some programs report progress only to a terminal: with
    `as_terminal` the program believes that both its outputs are one, and `on_line` gets both.
    """
    recent: deque[str] = deque(maxlen=_LINES_REMEMBERED)
    reader, writer = _open_terminal() if as_terminal else os.pipe()
    with (
        open(reader, "rb", buffering=0) as our_end,
        open(writer, "wb", buffering=0) as childs_end,
        tempfile.TemporaryFile() as output,
    ):
        stdout = writer if as_terminal else output
        with _started(command, env=env, cwd=cwd, stdout=stdout, stderr=writer) as child:
            childs_end.close()
            deadline = time.monotonic() + silence
            for data in _lines_and_pauses(our_end, child, _LINE_OR_BAR_END):
                line = _plain_text(data or b"")
                # A progress bar that is only drawn again is no progress.
                if line and line not in recent:
                    recent.append(line)
                    on_line(line)
                    deadline = time.monotonic() + silence
                elif time.monotonic() > deadline:
                    raise SilenceError(Path(command[0]).name, silence)
            child.wait()
        output.seek(0)
        return Completed(child.returncode, os.fsdecode(output.read()), "\n".join(recent))


def _open_terminal() -> tuple[int, int]:
    """Open a pseudo-terminal, and return its two ends as `os.pipe` does."""
    reader, writer = os.openpty()
    window_size = struct.pack("4H", _TERMINAL_ROWS, _TERMINAL_COLUMNS, 0, 0)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, window_size)
    return reader, writer


def _lines_and_pauses(
    output: IO[bytes], child: subprocess.Popen[bytes], line_end: re.Pattern[bytes]
) -> Iterator[bytes | None]:
    """Yield the child's lines, and None for each short pause, until the child ends.

    No wait is longer than that, since Python sits on a signal that comes just before a wait.
    """
    unfinished = b""
    is_open = True
    with selectors.DefaultSelector() as selector:
        selector.register(output, selectors.EVENT_READ)
        while is_open:
            # Ask the child itself: ssh may leave a process behind that keeps the output open.
            is_open = child.poll() is None
            if not selector.select(_PAUSE_SECONDS):
                yield None
                continue
            try:
                data = os.read(output.fileno(), _READ_BYTES)
            except OSError:  # how a terminal says that it was closed
                data = b""
            is_open = bool(data)
            *lines, unfinished = line_end.split(unfinished + data)
            yield from lines
    if unfinished:
        yield unfinished
    while child.poll() is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_PAUSE_SECONDS)
        yield None


def _plain_text(line: bytes) -> str:
    text = _ESCAPE_SEQUENCE.sub("", line.decode("utf-8", "replace"))
    return redact(text.strip())


@contextlib.contextmanager
def thread_pool(size: int) -> Iterator[ThreadPoolExecutor]:
    """Open a pool that passes Ctrl-C on to its threads.

    The `run`, `stream` or `watch` that a thread is in then raises `KeyboardInterrupt`.
    """
    with ThreadPoolExecutor(size) as pool:
        try:
            yield pool
        except KeyboardInterrupt:
            closing = threading.Thread(target=pool.shutdown, kwargs={"cancel_futures": True})
            closing.start()
            _pool_is_stopping.set()
            try:
                while closing.is_alive():
                    _interrupt_other_threads()
                    closing.join(0.1)
            finally:
                _pool_is_stopping.clear()
            raise


def raise_if_interrupted() -> None:
    """Take a pool's Ctrl-C, in a thread that works for long without waiting for a program."""
    if _pool_is_stopping.is_set() and threading.current_thread() not in _interrupted_threads:
        _interrupted_threads.add(threading.current_thread())
        raise KeyboardInterrupt


def _interrupt_other_threads() -> None:
    """Stop the child that each other thread is waiting for, but only once for each thread."""
    for child, owner in list(_running_children.items()):
        if owner.thread is threading.current_thread() or owner.thread in _interrupted_threads:
            continue
        _interrupted_threads.add(owner.thread)
        _interrupted_children.add(child)
        owner.stop(child)


def _signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, number)


@contextlib.contextmanager
def _started(
    command: Command,
    *,
    env: Mapping[str, str] | None,
    cwd: Path | None = None,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | int = subprocess.PIPE,
    stderr: int = subprocess.PIPE,
    stop: Stop = press_ctrl_c,
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a child, and see that it has ended when the block does, however that happens."""
    arguments = [str(part) for part in command]
    _log.debug("$ %s", redact(shlex.join(arguments)))
    try:
        # In a session of its own, the child gets exactly one Ctrl-C, which is ours.
        # A second one makes the engines skip their clean-up.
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
        message = f"cannot run {arguments[0]}: {error.strerror}"
        raise ServiceError(message, "Install it, or put it on PATH.") from error
    _running_children[child] = _Owner(threading.current_thread(), stop)
    try:
        with child:
            try:
                yield child
            except BaseException:
                _stop_or_kill(child, stop)
                raise
    finally:
        del _running_children[child]
    if child in _interrupted_children:
        _interrupted_children.remove(child)
        raise KeyboardInterrupt


def _stop_or_kill(child: subprocess.Popen[bytes], stop: Stop) -> None:
    """Ask a child to end, and kill it if it does not do so in time."""
    stop(child)
    try:
        child.communicate(timeout=SECONDS_TO_CLEAN_UP)
    except (subprocess.TimeoutExpired, ValueError):
        _signal_group(child, signal.SIGKILL)
