"""The credentials that `docker login` and `podman login` stored."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from rocmimg import secrets
from rocmimg.errors import ServiceError
from rocmimg.system.settings import config_home


@dataclass(frozen=True)
class Credentials:
    """A login to one registry."""

    user: str
    password: str = field(repr=False)
    #: Some registries hand out a refresh token at login, in place of the password.
    is_identity_token: bool = False


def stored_credentials(registry: str) -> Credentials | None:
    """Return the first stored login for a registry, looking in Podman's files before Docker's."""
    # None stands for Docker's own file, with its credential helpers.
    for path in (*_podman_auth_files(), None):
        entry = _read_entry(path, registry)
        identity_token = entry.get("identitytoken")
        if secret := identity_token or entry.get("password"):
            secrets.hide(secret)
            user = entry.get("username") or ""
            return Credentials(user, secret, is_identity_token=bool(identity_token))
    return None


def _podman_auth_files() -> list[str]:
    runtime_folder = os.environ.get("XDG_RUNTIME_DIR", "/run")
    paths = [
        os.environ.get("REGISTRY_AUTH_FILE"),
        f"{runtime_folder}/containers/auth.json",
        f"/run/containers/{os.getuid()}/auth.json",
        str(config_home() / "containers/auth.json"),
    ]
    return [path for path in paths if path and os.access(path, os.R_OK)]


def _read_entry(path: str | None, registry: str) -> dict[str, str]:
    """Return what one file holds for the registry, with its keys in lower case."""
    from docker import auth, errors  # slow to import, and needed only for a login

    try:
        entry = auth.load_config(path).resolve_authconfig(registry) or {}
    except (errors.DockerException, auth.credentials.StoreError, ValueError) as error:
        message = f"cannot read the stored credentials for {registry}: {error}"
        raise ServiceError(message, "Repair the credential helper, or log in again.") from error
    return {key.lower(): value for key, value in entry.items()}
