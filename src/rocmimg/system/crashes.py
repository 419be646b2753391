"""Turns any exception into one of our errors, keeping the traceback of an unforeseen one in a log."""

from __future__ import annotations

import contextlib
import platform
import tempfile
import traceback

from rocmimg import __version__
from rocmimg.errors import InternalError, RocmimgError, from_os_error
from rocmimg.secrets import redact
from rocmimg.system import storage

LONGEST_MESSAGE = 300


def as_reportable(error: Exception) -> RocmimgError:
    """The error itself if it is ours; otherwise one of ours that stands for it."""
    if isinstance(error, RocmimgError):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    summary = redact(f"{type(error).__name__}: {error}").partition("\n")[0][:LONGEST_MESSAGE]
    log = _write_log(error)
    where = f"with the log {log}" if log else "with the output of --debug"
    reportable = InternalError(
        f"rocmimg met something that it did not expect: {summary}", f"Please report it, {where}."
    )
    reportable.log, reportable.__cause__ = log, error
    return reportable


def _write_log(error: Exception) -> str | None:
    """The log's path, or None if it can be written neither to the cache nor to the temporary folder."""
    heading = f"rocmimg {__version__}, Python {platform.python_version()}, {platform.platform()}\n"
    text = heading + redact("".join(traceback.format_exception(error)))
    for find_folder in (lambda: storage.cache_dir("logs"), tempfile.gettempdir):
        with contextlib.suppress(OSError):
            descriptor, path = tempfile.mkstemp(".log", "rocmimg-crash-", str(find_folder()))
            with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
            return path
    return None
