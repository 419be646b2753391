"""Turns any exception into one of our errors, and logs the traceback of an unforeseen one."""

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
    """Return the error itself if it is ours, or else one of ours that stands for it."""
    if isinstance(error, RocmimgError):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    description = redact(f"{type(error).__name__}: {error}")
    summary = description.partition("\n")[0][:LONGEST_MESSAGE]
    log = _write_log(error)
    if log:
        hint = f"Please report it, with the log {log}."
    else:
        hint = "Please report it, with the output of --debug."
    reportable = InternalError(f"rocmimg met something that it did not expect: {summary}", hint)
    reportable.log = log
    reportable.__cause__ = error
    return reportable


def _write_log(error: Exception) -> str | None:
    """Write the traceback to the cache, or else to the temporary folder, and return its path.

    Return None if neither can be written to.
    """
    heading = f"rocmimg {__version__}, Python {platform.python_version()}, {platform.platform()}\n"
    text = heading + redact("".join(traceback.format_exception(error)))
    for find_folder in (lambda: storage.cache_dir("logs"), tempfile.gettempdir):
        with contextlib.suppress(OSError):
            folder = str(find_folder())
            descriptor, path = tempfile.mkstemp(suffix=".log", prefix="rocmimg-crash-", dir=folder)
            with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
            return path
    return None
