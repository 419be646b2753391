"""An image, as an engine describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rocmimg.system import storage

#: The only platform that ROCm exists for. It is always named, since an engine would otherwise
#: choose the host's own.
PLATFORM = "linux/amd64"
#: The keys of an image's configuration that go into `Image.content`.
_CONTENT_SETTINGS = ("Env", "User", "Entrypoint", "Cmd", "Labels")


@dataclass(frozen=True)
class Image:
    """An image that an engine has."""

    id: str
    #: Its names of the form NAME@sha256:DIGEST.
    digests: Sequence[str]
    tags: Sequence[str]
    labels: Mapping[str, str]
    env: Mapping[str, str]
    user: str
    workdir: str = "/"
    #: A hash of the layers and settings. Unlike the id, it is the same in every engine and store.
    content: str | None = None
    platform: str = PLATFORM
    #: When it was last named, loaded or pulled here, if the engine says.
    tagged_at: str | None = None

    @classmethod
    def from_inspection(cls, data: Mapping[str, Any]) -> Image:
        """Read one entry of `image inspect`, where an empty value may be null or missing."""
        config = data.get("Config") or {}
        layers = (data.get("RootFS") or {}).get("Layers")
        settings = {key: config.get(key) or None for key in _CONTENT_SETTINGS}
        workdir = config.get("WorkingDir") or "/"
        system = data.get("Os") or "linux"
        processor = data.get("Architecture") or "amd64"
        return cls(
            id=data["Id"].removeprefix("sha256:"),
            digests=data.get("RepoDigests") or [],
            tags=data.get("RepoTags") or [],
            labels=config.get("Labels") or {},
            env=variables_of(config),
            user=config.get("User") or "",
            workdir=workdir,
            content=storage.digest(layers, settings, workdir),
            platform=f"{system}/{processor}",
            tagged_at=(data.get("Metadata") or {}).get("LastTagTime"),
        )


def readable_size(size: float) -> str:
    """Format a number of bytes, such as "1.5 GB" or "20 MB"."""
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB"


def variables_of(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables that an image's configuration sets."""
    variables = {}
    for entry in config.get("Env") or []:
        name, _, value = entry.partition("=")
        variables[name] = value
    return variables
