"""Finds or pulls a base image, and learns whether a registry has it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rocmimg.engine import PLATFORM_FLAG, Engine
from rocmimg.errors import InputError, RocmimgError, ServiceError
from rocmimg.image.base import Base
from rocmimg.image.model import PLATFORM, Image
from rocmimg.image.reference import Reference
from rocmimg.inspection.environments import ImageEnvironment
from rocmimg.progress import Progress
from rocmimg.system import storage


@contextlib.contextmanager
def pinned_for_build(base: Base, engine: Engine) -> Iterator[None]:
    """A new local name stays only if a build on it succeeds. The last of several to fail takes it away."""
    provisional = storage.cache_dir("bases") / f"{engine.name}-{base.image.id}"
    with storage.locked(provisional, shared=True) as lock:
        if base.is_only_here and engine.inspect(base.pinned) is None:
            provisional.touch()
            engine.tag(base.image.id, base.pinned)
        try:
            yield
        except BaseException:
            # If the engine is gone the name has to stay; the first error is the one to report.
            with contextlib.suppress(RocmimgError):
                if (
                    storage.is_sole_holder(lock)
                    and provisional.exists()
                    and len(engine.require(base.pinned).tags) > 1
                ):
                    engine.untag(base.pinned)
            raise
        provisional.unlink(missing_ok=True)


def find_or_pull(engine: Engine, name: str, progress: Progress) -> Image:
    """The image of that name, pulled if the engine lacks it."""
    image = engine.inspect(name) or _pull(engine, name, progress)
    if image.platform != PLATFORM:
        hint = f"Pull or build it with {PLATFORM_FLAG}."
        raise InputError(
            f"{engine.name}'s {name} is for {image.platform}, and ROCm needs {PLATFORM}", hint
        )
    return image


def _pull(engine: Engine, name: str, progress: Progress) -> Image:
    reference = Reference.parse(name)
    if reference.is_local:
        hint = "Build or load it first; localhost/ names are never pulled."
        raise InputError(f"{engine.name} has no image {name}", hint)
    from rocmimg.registry.pulling import pull_checked

    pull_checked(engine, reference, progress)
    image = engine.require(str(reference))
    names = _names_by_digest(image, reference)
    if (
        len(names) == 1
    ):  # of several, some may be left from when Podman had the image under another name
        _seen_in_registry(names[0]).touch()
    return image


def obtain(engine: Engine, name: str, progress: Progress, digest: str | None = None) -> Base:
    """The base of that name, pulled if the engine lacks it. A lock's `digest` goes before the tag."""
    reference = Reference.parse(name)
    wanted = reference.at(digest) if digest else reference
    image = find_or_pull(engine, str(wanted) if digest else name, progress)
    if reference.is_local:
        return Base(name, image, None)
    if wanted.digest:
        usable = engine.came_from_registry(image, wanted.at(wanted.digest), progress) is not False
        return Base(name, image, wanted.digest, builds_by_digest=usable)
    candidates = _names_by_digest(image, reference)
    for candidate in sorted(candidates, key=lambda entry: not _seen_in_registry(entry).exists()):
        verdict = engine.came_from_registry(image, candidate, progress)
        if verdict or (verdict is None and _registry_may_have(candidate, progress)):
            return Base(name, image, candidate.digest)
    return Base(name, image, None)


def _names_by_digest(image: Image, reference: Reference) -> list[Reference]:
    listed = [Reference.parse(entry) for entry in image.digests]
    return sorted((entry for entry in listed if entry.name == reference.name), key=str)


def _seen_in_registry(name: Reference) -> Path:
    """A file that exists once a registry was seen to have this digest."""
    return storage.cache_dir("origins") / storage.digest(str(name))


def _registry_may_have(name: Reference, progress: Progress) -> bool:
    if _seen_in_registry(name).exists():
        return True
    from rocmimg.registry.client import Client

    try:
        if not Client(name.registry, progress).digest(name):
            return False
    except (
        ServiceError
    ) as error:  # it may well have been pulled, through a mirror or before the registry went down
        progress.warn(
            f"cannot confirm that {name} is in its registry, so it may be valid only here: {error}"
        )
        return True
    _seen_in_registry(name).touch()
    return True


def environment_of(engine: Engine, name: str, progress: Progress) -> ImageEnvironment:
    return ImageEnvironment(engine, find_or_pull(engine, name, progress), name)
