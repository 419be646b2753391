"""What our images are called."""

from __future__ import annotations

from typing import NamedTuple

from rocmimg.image.reference import Reference

#: How many digits of the inputs' hash go into an immutable tag.
_HASH_DIGITS_IN_TAG = 16


class PublishedNames(NamedTuple):
    """The two names of an image in a registry."""

    #: Its tag holds the hash of the build's inputs.
    immutable: Reference
    #: Its tag is the arch alone, and moves to each newly published image.
    moving: Reference


def local_name(name: str, arch: str) -> str:
    """Return the default name of an image on this machine."""
    return f"localhost/rocmimg/{name}:{arch}"


def failed_name(name: str, arch: str) -> str:
    """Return the name for what is kept of a failed build. No command looks for an image there."""
    return f"localhost/rocmimg-failed/{name}:{arch}"


def moving_name(registry: str, name: str, arch: str) -> Reference:
    """Return the name under which a registry has the newest image for an arch."""
    return Reference.parse(f"{registry}/{name}:{arch}")


def published_names(registry: str, name: str, arch: str, inputs: str) -> PublishedNames:
    """Return both names of an image in a registry. `inputs` is the hash of the build's inputs."""
    immutable = Reference.parse(f"{registry}/{name}:{arch}-{inputs[:_HASH_DIGITS_IN_TAG]}")
    return PublishedNames(immutable, moving_name(registry, name, arch))
