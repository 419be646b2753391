"""How an engine is set up, as far as that changes what rocmimg does."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class EngineFacts:
    """What an engine says about its image store and its containers."""

    #: "docker" or "podman".
    name: str
    #: How it keeps images, such as overlay2.
    store: str = ""
    #: The folder that fills as images arrive. None if that is on another machine.
    folder: Path | None = None
    #: Where it puts an archive that it loads, if that is not in `folder`.
    temporary_folder: Path | None = None
    #: Whether it keeps each pulled layer twice: unpacked, and as it was downloaded.
    keeps_downloads: bool = False
    rootless: bool = False
    #: Whether it gives containers SELinux labels.
    selinux: bool = False
    #: Whether it can limit a container's CPUs. Without root that needs a delegated control group.
    limits_cpus: bool = True
    #: The OCI runtime's name, if the engine says.
    runtime: str = ""
