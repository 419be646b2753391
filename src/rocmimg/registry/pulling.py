"""Finds and pulls published images."""

from __future__ import annotations

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from rocmimg.engine import Engine
from rocmimg.errors import InputError, ServiceError
from rocmimg.image import labels
from rocmimg.image.reference import Reference
from rocmimg.progress import Progress
from rocmimg.registry.client import Client, NotAnImageError, RemoteImage

# ROCm images unpack to between 2.5 and 4 times their download.
LEAST_GROWTH, MOST_GROWTH = 2.5, 4


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def require_room(engine: Engine, image: RemoteImage, name: str, progress: Progress) -> None:
    facts, size = engine.read_facts(), sum(image.layer_sizes)
    if facts.folder is None:
        return
    kept = size if facts.keeps_downloads else 0
    least, most = size * LEAST_GROWTH + kept, size * MOST_GROWTH + kept
    free = shutil.disk_usage(facts.folder).free
    message = f"{name} takes {gigabytes(least)} to {gigabytes(most)}, and {facts.folder} has {gigabytes(free)} free"
    if free < least:
        hint = f"Free some space. If most of its layers are here already, run `{engine.name} pull` yourself."
        raise ServiceError(message, hint)
    if free < most:
        progress.warn(message)


def pull_checked(engine: Engine, reference: Reference, progress: Progress) -> None:
    """Pull, after seeing that it fits."""
    try:
        remote = Client(reference.registry, progress).image(reference)
    except ServiceError as error:  # the engine may have a mirror or a proxy that we lack
        progress.warn(f"the size of {reference} is unknown, so free disk is not checked: {error}")
    else:
        if remote:
            require_room(engine, remote, str(reference), progress)
    engine.transfer("pull", reference, progress)


def find_published(reference: Reference, progress: Progress) -> RemoteImage:
    client = Client(reference.registry, progress)
    if image := client.image(reference):
        return image
    others = [tag for tag in client.tags(reference) if "-" not in tag]
    has = f" It has {', '.join(others)}." if others else ""
    name = reference.repository.rpartition("/")[2]
    raise InputError(
        f"{reference} is not published.{has}", f"Build it with `rocmimg build {name} --arch ARCH`."
    )


def pull_published(engine: Engine, reference: Reference, progress: Progress) -> Reference:
    """By digest, so that the image is the one that was looked up even if the tag moves meanwhile."""
    remote = find_published(reference, progress)
    exact = reference.at(remote.digest)
    if (image := engine.inspect(str(exact))) is None:
        require_room(engine, remote, str(reference), progress)
        engine.transfer("pull", exact, progress)
        image = engine.require(str(exact))
    if reference.tag:
        engine.tag(image.id, str(replace(reference, digest=None)))
    return exact


def list_published(repository: Reference, progress: Progress) -> list[dict[str, Any]]:
    client = Client(repository.registry, progress)
    tags = client.tags(repository)

    def image_at(tag: str) -> RemoteImage | None:
        try:
            return client.image(replace(repository, tag=tag))
        except NotAnImageError as error:
            progress.warn(f"{error}, so it is not listed")
            return None

    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(image_at, tags))
    return [
        {
            "tag": tag,
            "digest": image.digest,
            "arch": image.labels.get(labels.ARCH),
            "size": sum(image.layer_sizes),
            "created": image.created,
            "versions": _versions(image),
            "not_checked": list(filter(None, image.labels.get(labels.NOT_CHECKED, "").split(","))),
        }
        for tag, image in zip(tags, images, strict=True)
        if image
    ]


def _versions(image: RemoteImage) -> dict[str, str]:
    try:
        return dict(json.loads(image.labels.get(labels.VERSIONS, "{}")))
    except (ValueError, TypeError):  # someone else's image in the same repository
        return {}
