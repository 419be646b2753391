"""Keeps credentials out of logs, locks and messages."""

from __future__ import annotations

import re

_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_known: set[str] = set()


def hide(value: str | None) -> None:
    """Redact this value from now on, wherever it turns up."""
    if value and len(value) >= 6:  # anything shorter would also mangle ordinary words
        _known.add(value)


def redact(text: str) -> str:
    """Return text with known secrets, and logins in addresses, replaced by stars."""
    for value in tuple(_known):
        text = text.replace(value, "***")
    return _URL_CREDENTIALS.sub("***@", text)


def without_credentials(url: str) -> str:
    """Return an address without its login. An ssh address keeps its user, which is no secret."""
    return url if url.startswith("ssh://") else _URL_CREDENTIALS.sub("", url)
