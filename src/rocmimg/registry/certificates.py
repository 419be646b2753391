"""The certificates that the engines use for a registry, so that we can reach whatever they can."""

from __future__ import annotations

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

import requests

from rocmimg.errors import InputError
from rocmimg.system import storage
from rocmimg.system.settings import config_home


@dataclass(frozen=True)
class Certificates:
    #: The path of a bundle of authorities to trust.
    authorities: str
    #: The paths of a client certificate and its key.
    client: tuple[str, str] | None


def _folders(registry: str) -> list[Path]:
    """Podman's, rootless Docker's and Docker Desktop's for this user, then the machine's."""
    docker_home = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    homes: list[Path | str] = [
        Path.home() / ".config/containers",
        config_home() / "docker",
        docker_home,
        "/etc/containers",
        "/etc/docker",
    ]
    folders = [Path(home, "certs.d", registry) for home in homes]
    return [folder for folder in folders if os.access(folder, os.R_OK | os.X_OK)]


def certificates_for(registry: str, bundle: str | None) -> Certificates:
    """Trusts `bundle` or else the usual authorities, those of this machine, and those in the registry's certs.d."""
    files = [
        file
        for folder in _folders(registry)
        for file in sorted(folder.iterdir())
        if os.access(file, os.R_OK)
    ]
    own = [file for file in files if file.suffix == ".crt"]
    for file in own:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
        except ssl.SSLError as error:
            raise InputError(
                f"{file} is not a certificate in PEM form", "Correct or remove it."
            ) from error
    usual = bundle or requests.utils.DEFAULT_CA_BUNDLE_PATH
    sources = dict.fromkeys([usual, ssl.get_default_verify_paths().cafile or usual, *map(str, own)])
    text = "\n".join(Path(source).read_text("utf-8", "replace") for source in sources)
    folder = storage.cached_folder(
        "authorities", storage.digest(text), lambda new: storage.write_text(new / "ca.pem", text)
    )
    pairs = [(str(file), str(file.with_suffix(".key"))) for file in files if file.suffix == ".cert"]
    return Certificates(
        str(folder / "ca.pem"), next((pair for pair in pairs if Path(pair[1]) in files), None)
    )
