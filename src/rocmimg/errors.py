"""Every expected failure, with its exit code."""

from __future__ import annotations

import errno
from collections.abc import Iterable

from rocmimg.secrets import redact

#: Begins a line of a hint that is a command. Such a line is never wrapped, so it can be pasted.
COMMAND_INDENT = "    $ "


class RocmimgError(Exception):
    """The root of all our errors. The message gives the cause, and `hint` the next step."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint

    def to_json(self) -> dict[str, object]:
        """Return what `--json` prints for this error, with credentials hidden."""
        return {
            "message": redact(str(self)),
            "hint": redact(self.hint),
            "exit_code": self.exit_code,
        }


class InternalError(RocmimgError):
    """Something that rocmimg did not foresee."""

    #: The file with the traceback.
    log: str | None = None

    def to_json(self) -> dict[str, object]:
        """Return the usual fields, and the path of the log."""
        return super().to_json() | {"log": self.log}


class BuildError(RocmimgError):
    """A build step or a check failed."""


class InputError(RocmimgError):
    """Bad usage, or a file that cannot be used."""

    exit_code = 2


class RefusedError(RocmimgError):
    """The plan has no solution, would harm the base, or asks for an arch that the base lacks."""

    exit_code = 3


class ServiceError(RocmimgError):
    """Trouble with the engine, a registry, the network or the disk."""

    exit_code = 4


class SilenceError(ServiceError):
    """A program or a server gave no sign of life in time."""

    def __init__(self, what: str, seconds: float) -> None:
        hint = "Check the network and the server. If it is only slow, raise ROCMIMG_SILENCE_LIMIT."
        super().__init__(f"{what} was silent for {seconds:g} s", hint)


def from_os_error(error: OSError) -> RocmimgError:
    """Turn an `OSError` into one of ours. Any cause but a full disk counts as a bad path."""
    where = f" ({error.filename})" if error.filename else ""
    ours: RocmimgError
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        hint = "Free some space, or point ROCMIMG_CACHE_DIR at another disk."
        ours = ServiceError(f"the disk is full{where}", hint)
    else:
        hint = "Check that path and its permissions."
        ours = InputError(f"{error.strerror or error}{where}", hint)
    ours.__cause__ = error
    return ours


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean" question to append to a message, or "" if no choice is close."""
    import difflib  # here, because every command imports this module at start-up

    matches = difflib.get_close_matches(word, list(choices), n=1)
    if not matches:
        return ""
    return f" Did you mean {matches[0]!r}?"
