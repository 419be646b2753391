"""A base image, and a name for it that cannot come to mean another."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from rocmimg.image.model import Image
from rocmimg.image.reference import Reference


class LockedBase(BaseModel):
    """How a lock names its base."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    image: str
    #: The registry's digest. Without one the lock holds only on machines that have the image with this id
    #: or, since ids differ between image stores, with this content.
    digest: str | None = None
    id: str | None = None
    content: str | None = None


@dataclass(frozen=True)
class Base:
    #: As the recipe or the user wrote it.
    name: str
    image: Image
    #: Its digest in a registry, if it has one.
    digest: str | None
    #: False if the engine knows that digest and yet cannot build on it, as after `docker load`.
    builds_by_digest: bool = True

    @property
    def is_only_here(self) -> bool:
        return not (self.digest and self.builds_by_digest)

    @property
    def pinned(self) -> str:
        """For FROM, which cannot take an image id."""
        if self.is_only_here:
            return f"localhost/rocmimg-base:{self.image.id[:24]}"
        return str(Reference.parse(self.name).at(str(self.digest)))

    @property
    def user(self) -> str | None:
        return None if self.image.user.partition(":")[0] in ("", "0", "root") else self.image.user

    def locked(self, previous: LockedBase | None = None) -> LockedBase:
        """Its entry in a lock. A `previous` entry for the same image is kept, so that lock does not go stale."""
        if self.digest:
            return LockedBase(image=self.name, digest=self.digest)
        if previous and (
            previous.id == self.image.id
            or (previous.content and previous.content == self.image.content)
        ):
            return previous.model_copy(update={"image": self.name})
        return LockedBase(image=self.name, id=self.image.id, content=self.image.content)
