"""What SELinux needs before a container may read our files or open a GPU."""

from __future__ import annotations

import os
from pathlib import Path

#: What an engine's `:z` sets: any container may read the file, if its own permissions allow.
SHARED_LABEL = b"system_u:object_r:container_file_t:s0"
_ATTRIBUTE = "security.selinux"


def _is_switched_on(name: str) -> bool:
    file = Path(os.environ.get("ROCMIMG_HOST_ROOT", "/"), "sys/fs/selinux", name)
    return os.access(file, os.R_OK) and file.read_text().startswith("1")


def is_enforcing() -> bool:
    """Say whether SELinux enforces its policy on this machine."""
    return _is_switched_on("enforce")


def containers_may_use_devices() -> bool:
    """Say whether SELinux lets containers open devices, such as a GPU."""
    return _is_switched_on("booleans/container_use_devices")


def share_with_containers(folder: Path) -> None:
    """Label a folder and all in it so that containers may read them. Links are not followed.

    Raise `OSError` on a file system that cannot store labels.
    """
    os.setxattr(folder, _ATTRIBUTE, SHARED_LABEL, follow_symlinks=False)
    for parent, subfolders, names in os.walk(folder):
        for name in (*subfolders, *names):
            os.setxattr(os.path.join(parent, name), _ATTRIBUTE, SHARED_LABEL, follow_symlinks=False)
