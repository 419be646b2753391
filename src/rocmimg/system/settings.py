"""Settings from the user's environment that more than one part reads."""

from __future__ import annotations

import os
import re
from pathlib import Path

from rocmimg.errors import InputError

DEFAULT_SILENCE_SECONDS = 120


def config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def silence_limit() -> float:
    """How many seconds git or a server may go without a sign of life."""
    text = os.environ.get("ROCMIMG_SILENCE_LIMIT") or str(DEFAULT_SILENCE_SECONDS)
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text) or not float(text):
        raise InputError(
            f"ROCMIMG_SILENCE_LIMIT is {text!r}",
            "Give it a number of seconds above 0, such as 300.",
        )
    return float(text)
