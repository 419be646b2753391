"""The certificates that the engines use for a registry, so that we reach whatever they can."""

from __future__ import annotations

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

import requests

from rocmimg.errors import InputError
from rocmimg.system import storage
from rocmimg.system.settings import config_home, docker_home


@dataclass(frozen=True)
class Certificates:
    """The TLS files for one registry, in the form that requests takes."""

    #: The path of a bundle of authorities to trust.
    authorities: str
    #: The paths of a client certificate and its key.
    client: tuple[str, str] | None


def certificates_for(registry: str, bundle: str | None) -> Certificates:
    """Gather the authorities to trust for a registry, and the client certificate to show it.

    The authorities are those of `bundle` (by default, requests' own), those of this machine, and
    those in the registry's certs.d folders.
    """
    files = _files_in_certs_d(registry)
    registry_authorities = [file for file in files if file.suffix == ".crt"]
    for file in registry_authorities:
        _require_pem(file)
    usual = bundle or requests.utils.DEFAULT_CA_BUNDLE_PATH
    machine = ssl.get_default_verify_paths().cafile or usual
    joined = _joined_bundle([usual, machine, *map(str, registry_authorities)])
    return Certificates(str(joined), _client_certificate(files))


def _files_in_certs_d(registry: str) -> list[Path]:
    """Return the readable files that any engine keeps for the registry, the user's own first."""
    homes = [
        Path.home() / ".config/containers",  # Podman
        config_home() / "docker",  # rootless Docker
        docker_home(),  # Docker Desktop
        Path("/etc/containers"),
        Path("/etc/docker"),
    ]
    files = []
    for home in homes:
        folder = home / "certs.d" / registry
        if os.access(folder, os.R_OK | os.X_OK):
            files += [file for file in sorted(folder.iterdir()) if os.access(file, os.R_OK)]
    return files


def _require_pem(file: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except ssl.SSLError as error:
        message = f"{file} is not a certificate in PEM form"
        raise InputError(message, "Correct or remove it.") from error


def _joined_bundle(paths: list[str]) -> Path:
    """Return a cached file that holds all these bundles, since requests takes only one."""
    distinct_paths = dict.fromkeys(paths)
    text = "\n".join(Path(path).read_text("utf-8", "replace") for path in distinct_paths)

    def fill(folder: Path) -> None:
        storage.write_text(folder / "ca.pem", text)

    return storage.cached_folder("authorities", storage.digest(text), fill) / "ca.pem"


def _client_certificate(files: list[Path]) -> tuple[str, str] | None:
    """Return the first NAME.cert that has a NAME.key beside it, and that key."""
    for file in files:
        key = file.with_suffix(".key")
        if file.suffix == ".cert" and key in files:
            return str(file), str(key)
    return None
