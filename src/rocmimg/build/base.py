"""Finds the base image, and a name for it that cannot come to mean another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from rocmimg import storage
from rocmimg.engine import Engine, Image
from rocmimg.environments import ImageEnvironment
from rocmimg.errors import InputError, RocmimgError
from rocmimg.plan.lock import LockedBase
from rocmimg.progress import Progress
from rocmimg.reference import Reference


@dataclass(frozen=True)
class Base:
    #: As the recipe or the user wrote it.
    name: str
    image: Image
    digest: str | None

    @property
    def pinned(self) -> str:
        """For FROM, which cannot take an image id."""
        return (
            str(Reference.parse(self.name).at(self.digest))
            if self.digest
            else f"localhost/rocmimg-base:{self.image.id[:24]}"
        )

    @property
    def user(self) -> str | None:
        return None if self.image.user.partition(":")[0] in ("", "0", "root") else self.image.user

    @property
    def locked(self) -> LockedBase:
        return LockedBase(image=self.name, digest=self.digest, id=None if self.digest else self.image.id)

    @contextlib.contextmanager
    def pinned_for_build(self, engine: Engine) -> Iterator[None]:
        """A new local name stays only if a build on it succeeds. The last of several to fail takes it away."""
        provisional = storage.cache_dir("bases") / f"{engine.name}-{self.image.id}"
        with storage.locked(provisional, shared=True) as lock:
            if not self.digest and engine.inspect(self.pinned) is None:
                provisional.touch()
                engine.tag(self.image.id, self.pinned)
            try:
                yield
            except BaseException:
                # If the engine is gone the name has to stay; the first error is the one to report.
                with contextlib.suppress(RocmimgError):
                    if (
                        storage.is_sole_holder(lock)
                        and provisional.exists()
                        and len(engine.require(self.pinned).tags) > 1
                    ):
                        engine.untag(self.pinned)
                raise
            provisional.unlink(missing_ok=True)


def obtain(engine: Engine, name: str, progress: Progress, digest: str | None = None) -> Base:
    """The image of that name, pulled if the engine lacks it. A lock's `digest` goes before the tag."""
    reference = Reference.parse(name)
    wanted = reference.at(digest) if digest else reference
    image = engine.inspect(str(wanted) if digest else name)
    if image is None:
        if reference.is_local:
            raise InputError(
                f"{engine.name} has no image {name}", "Build or load it first; localhost/ names are never pulled."
            )
        from rocmimg.registry.pulling import pull_checked

        pull_checked(engine, wanted, progress)
        image = engine.require(str(wanted))
    known = sorted(str(found.digest) for found in map(Reference.parse, image.digests) if found.name == reference.name)
    return Base(name, image, None if reference.is_local else wanted.digest or next(iter(known), None))


def environment_of(engine: Engine, name: str, progress: Progress) -> ImageEnvironment:
    return ImageEnvironment(engine, obtain(engine, name, progress).image, name)
