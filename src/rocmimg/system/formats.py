"""Reading the formats that rocmimg stores: their versions, and their shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pydantic import ConfigDict, ValidationError

from rocmimg.errors import InputError

#: For the models of stored formats. A later release may add keys without raising the version.
STORED = ConfigDict(extra="ignore", defer_build=True)


def refuse_newer(found: object, known: int, what: str) -> None:
    """Raise `InputError` unless `found` is a format version that this release can read."""
    if not isinstance(found, int):
        raise InputError(f"{what} has no format version", "Check that it is the right file.")
    if found > known:
        message = f"{what} has format {found}, and this rocmimg reads up to {known}"
        raise InputError(message, "Upgrade rocmimg.")


@contextlib.contextmanager
def validating(what: str, hint: str) -> Iterator[None]:
    """Turn a model's complaint about stored data into an `InputError` that names the bad key."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"])
        raise InputError(f"{what} is damaged at {key}: {first['msg']}", hint) from None
