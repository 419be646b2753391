"""The user's registry settings: config.toml in the rocmimg folder of XDG_CONFIG_HOME."""

from __future__ import annotations

import ipaddress
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rocmimg.errors import InputError, nearest
from rocmimg.image.reference import Reference
from rocmimg.system.settings import config_home
from rocmimg.system.textfiles import read_toml

_KEYS = {"registry": str, "insecure-registries": list}


def config_file() -> Path:
    return config_home() / "rocmimg" / "config.toml"


def _settings() -> dict[str, Any]:
    table = read_toml(config_file()) if config_file().exists() else {}
    for key, value in table.items():
        if not isinstance(value, _KEYS.get(key, ())):
            hint = "It takes `registry`, a string, and `insecure-registries`, a list."
            raise InputError(
                f"{config_file()}: cannot use `{key}`.{'' if key in _KEYS else nearest(key, _KEYS)}",
                hint,
            )
    return table


def find_registry(flag: str | None) -> str | None:
    """HOST/PREFIX, from the flag, the variable or the file."""
    registry = (
        flag or os.environ.get("ROCMIMG_REGISTRY") or _settings().get("registry") or ""
    ).rstrip("/")
    if not registry:
        return None
    # Without a host, the engine would quietly take it for an account on Docker Hub.
    if (
        "://" in registry
        or Reference.parse(f"{registry}/name").registry != registry.partition("/")[0]
    ):
        raise InputError(
            f"the registry {registry!r} is not HOST/PREFIX",
            "Write it like ghcr.io/my-team or docker.io/me.",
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
