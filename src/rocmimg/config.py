"""The user's own settings: config.toml in the rocmimg folder of XDG_CONFIG_HOME."""

from __future__ import annotations

import ipaddress
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rocmimg.errors import InputError, nearest
from rocmimg.reference import Reference
from rocmimg.textfiles import read_toml

DEFAULT_SILENCE_SECONDS = 120
_KEYS = {"registry": str, "insecure-registries": list}


def config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def config_file() -> Path:
    return config_home() / "rocmimg" / "config.toml"


def _settings() -> dict[str, Any]:
    table = read_toml(config_file()) if config_file().exists() else {}
    for key, value in table.items():
        if not isinstance(value, _KEYS.get(key, ())):
            hint = "It takes `registry`, a string, and `insecure-registries`, a list."
            raise InputError(f"{config_file()}: cannot use `{key}`.{'' if key in _KEYS else nearest(key, _KEYS)}", hint)
    return table


def find_registry(flag: str | None) -> str | None:
    """HOST/PREFIX, from the flag, the variable or the file."""
    registry = (flag or os.environ.get("ROCMIMG_REGISTRY") or _settings().get("registry") or "").rstrip("/")
    if not registry:
        return None
    # Without a host, the engine would quietly take it for an account on Docker Hub.
    if "://" in registry or Reference.parse(f"{registry}/name").registry != registry.partition("/")[0]:
        raise InputError(
            f"the registry {registry!r} is not HOST/PREFIX", "Write it like ghcr.io/my-team or docker.io/me."
        )
    return registry


def require_registry(flag: str | None) -> str:
    if registry := find_registry(flag):
        return registry
    raise InputError(
        "no registry is set",
        f"Pass --registry HOST/PREFIX, set ROCMIMG_REGISTRY, or put `registry` in {config_file()}.",
    )


def allows_plain_http(registry: str) -> bool:
    """As for Docker: loopback, and whatever the user lists."""
    host = urlsplit(f"//{registry}").hostname or ""
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    return is_loopback or registry in _settings().get("insecure-registries", [])


def silence_limit() -> float:
    """How many seconds git or a server may go without a sign of life."""
    text = os.environ.get("ROCMIMG_SILENCE_LIMIT") or str(DEFAULT_SILENCE_SECONDS)
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text) or not float(text):
        raise InputError(f"ROCMIMG_SILENCE_LIMIT is {text!r}", "Give it a number of seconds above 0, such as 300.")
    return float(text)
