"""Checks the free disk space before an image is copied."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from pathlib import Path

from rocmimg.engine import EngineFacts
from rocmimg.errors import ServiceError
from rocmimg.image.model import readable_size
from rocmimg.slim.layers import LAYER_BYTES
from rocmimg.system import storage

#: How large the compressed layers are at most, as a share of the unpacked ones.
_DOWNLOAD_SHARE = 0.5


def require_room(facts: EngineFacts, size: int, name: str, *, loads: bool = True) -> None:
    """Refuse to begin on an image of this unpacked size if a disk would fill.

    One copy is in our cache, one in the engine's temporary folder, and one in its store if a new
    image is loaded. No more than two exist at the same time.
    """
    one_layer = min(size, LAYER_BYTES)
    downloads = int(size * _DOWNLOAD_SHARE) if facts.keeps_downloads else 0
    copies: list[tuple[Path | None, int]] = [
        (storage.cache_dir("scratch"), size + downloads + one_layer),
        (facts.temporary_folder or facts.folder, downloads or size),
        (facts.folder if loads else None, size),
    ]
    needed: Counter[int] = Counter()
    folders: dict[int, Path] = {}
    for folder, copy_size in copies:
        if folder:  # a remote engine's disk cannot be seen
            disk = os.stat(folder).st_dev
            needed[disk] += copy_size
            folders.setdefault(disk, folder)
    for disk, folder in folders.items():
        at_once = min(needed[disk], 2 * size + one_layer)
        free = shutil.disk_usage(folder).free
        if free < at_once:
            message = (
                f"copying {name} takes {readable_size(at_once)} on the disk of {folder}, "
                f"which has {readable_size(free)} free"
            )
            hint = "Free some space there. ROCMIMG_CACHE_DIR moves rocmimg's own copy elsewhere."
            raise ServiceError(message, hint)
