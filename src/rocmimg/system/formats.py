"""Versions of stored formats."""

from __future__ import annotations

from rocmimg.errors import InputError


def refuse_newer(found: object, known: int, what: str) -> None:
    if not isinstance(found, int):
        raise InputError(f"{what} has no format version", "Check that it is the right file.")
    if found > known:
        raise InputError(
            f"{what} has format {found}, and this rocmimg reads up to {known}", "Upgrade rocmimg."
        )
