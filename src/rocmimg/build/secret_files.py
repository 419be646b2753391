"""Writes the files that a build mounts as secrets. They are in no layer and no context."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from rocmimg.system import storage
from rocmimg.system.index_settings import HostSettings


def write_secret_files(
    settings: HostSettings, values: Mapping[str, str], path: Path, jobs: int | None = None
) -> dict[str, Path]:
    """Write the settings and the steps' secrets to `path`. Return each secret's file, by id."""
    files = {}
    if settings.ca_bundle:
        files["ca"] = Path(settings.ca_bundle)
    contents = {"env": settings.installer_env(), "jobs": jobs, "values": values}
    if given := {key: value for key, value in contents.items() if value}:
        path.parent.chmod(0o700)
        storage.write_text(path, json.dumps(given))
        files["rocmimg"] = path
    return files
