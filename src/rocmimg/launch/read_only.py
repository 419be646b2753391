"""What an image needs where it cannot be written to, as under Apptainer and enroot."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

from rocmimg.image import labels
from rocmimg.policy import load_policy

_DIGITS_OF_THE_IMAGE = 12


def writable_folders(
    image_labels: Mapping[str, str], image_env: Mapping[str, str], identity: str
) -> dict[str, str]:
    """Return variables that move first-use compilers out of the image, into the node's /tmp.

    Each user and image gets a folder, so that nobody loads kernels that were built for another.
    `identity` is the image's id or digest.
    """
    image = identity.removeprefix("sha256:")[:_DIGITS_OF_THE_IMAGE]
    variables = {}
    for entry in load_policy().runtime.first_use:
        builds_in_the_image = not entry.folder.startswith("~") and entry.variable not in image_env
        if builds_in_the_image and _may_have(entry.names, image_labels):
            variables[entry.variable] = f"/tmp/rocmimg-{os.getuid()}-{image}/{entry.names[0]}"
    return variables


def _may_have(names: list[str], image_labels: Mapping[str, str]) -> bool:
    """Only our own images list their protected packages."""
    try:
        return not set(json.loads(image_labels[labels.VERSIONS])).isdisjoint(names)
    except (KeyError, ValueError, TypeError):
        return True
