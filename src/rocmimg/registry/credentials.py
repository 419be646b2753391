"""The credentials that `docker login` and `podman login` stored."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from rocmimg import secrets
from rocmimg.errors import ServiceError
from rocmimg.system.settings import config_home


@dataclass(frozen=True)
class Credentials:
    user: str
    password: str = field(repr=False)
    #: Some registries hand out a refresh token at login, in place of the password.
    is_identity_token: bool = False


def stored_credentials(registry: str) -> Credentials | None:
    from docker import auth, errors

    podman_files = [
        os.environ.get("REGISTRY_AUTH_FILE"),
        f"{os.environ.get('XDG_RUNTIME_DIR', '/run')}/containers/auth.json",
    ]
    podman_files += [
        f"/run/containers/{os.getuid()}/auth.json",
        str(config_home() / "containers/auth.json"),
    ]
    # None is Docker's own file, with its credential helpers.
    for path in (*(path for path in podman_files if path and os.access(path, os.R_OK)), None):
        try:
            found = auth.load_config(path).resolve_authconfig(registry) or {}
        except (errors.DockerException, auth.credentials.StoreError, ValueError) as error:
            hint = "Repair the credential helper, or log in again."
            raise ServiceError(
                f"cannot read the stored credentials for {registry}: {error}", hint
            ) from error
        entry = {key.lower(): value for key, value in found.items()}
        if secret := entry.get("identitytoken") or entry.get("password"):
            secrets.hide(secret)
            return Credentials(
                entry.get("username") or "", secret, bool(entry.get("identitytoken"))
            )
    return None
