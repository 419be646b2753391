"""An image, as an engine describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rocmimg.system import storage

#: ROCm exists for no other. It is always named, since an engine would otherwise choose the host's own.
PLATFORM = "linux/amd64"


@dataclass(frozen=True)
class Image:
    id: str
    digests: Sequence[str]
    tags: Sequence[str]
    labels: Mapping[str, str]
    env: Mapping[str, str]
    user: str
    workdir: str = "/"
    #: A hash of the layers and settings. Unlike the id, it is the same in every engine and image store.
    content: str | None = None
    platform: str = PLATFORM
    #: When it was last named, loaded or pulled here, if the engine says.
    tagged_at: str | None = None

    @classmethod
    def from_inspection(cls, data: Mapping[str, Any]) -> Image:
        config = data.get("Config") or {}
        layers = (data.get("RootFS") or {}).get("Layers")
        settings = {
            key: config.get(key) or None for key in ("Env", "User", "Entrypoint", "Cmd", "Labels")
        }
        return cls(
            id=data["Id"].removeprefix("sha256:"),
            digests=data.get("RepoDigests") or [],
            tags=data.get("RepoTags") or [],
            labels=config.get("Labels") or {},
            env={
                name: value
                for name, _, value in (entry.partition("=") for entry in config.get("Env") or [])
            },
            user=config.get("User") or "",
            workdir=config.get("WorkingDir") or "/",
            content=storage.digest(layers, settings, config.get("WorkingDir") or "/"),
            platform=f"{data.get('Os') or 'linux'}/{data.get('Architecture') or 'amd64'}",
            tagged_at=(data.get("Metadata") or {}).get("LastTagTime"),
        )
