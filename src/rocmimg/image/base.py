"""A base image, and a name for it that cannot come to mean another."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from rocmimg.image.model import Image
from rocmimg.image.reference import Reference

#: How many digits of an image's id make the tag of a base that is only on this machine.
_ID_DIGITS_IN_TAG = 24
_ROOT_USERS = ("", "0", "root")


class LockedBase(BaseModel):
    """How a lock names its base."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    image: str
    #: The registry's digest. Without one, the lock holds only on machines that have an image with
    #: this id or, since ids differ between image stores, with this content.
    digest: str | None = None
    id: str | None = None
    content: str | None = None

    @property
    def identity(self) -> str:
        """What is the same for the same image, on every machine."""
        return str(self.digest or self.content or self.id)


@dataclass(frozen=True)
class Base:
    """The image that a build starts from, as the engine has it."""

    #: As the recipe or the user wrote it.
    name: str
    image: Image
    #: Its digest in a registry, if it has one.
    digest: str | None
    #: False if the engine knows that digest and yet cannot build on it, as after `docker load`.
    builds_by_digest: bool = True

    @property
    def is_only_here(self) -> bool:
        """Whether a build must use a local name for it, because no digest will do."""
        return not (self.digest and self.builds_by_digest)

    @property
    def pinned(self) -> str:
        """A name that can only mean this image. FROM needs one, as it cannot take an image id."""
        if self.is_only_here:
            return f"localhost/rocmimg-base:{self.image.id[:_ID_DIGITS_IN_TAG]}"
        return str(Reference.parse(self.name).at(str(self.digest)))

    @property
    def user(self) -> str | None:
        """The user that the image runs as, or None if that is root."""
        user_without_group = self.image.user.partition(":")[0]
        if user_without_group in _ROOT_USERS:
            return None
        return self.image.user

    def locked(self, previous: LockedBase | None = None) -> LockedBase:
        """Return the base's entry for a lock.

        A `previous` entry for the same image is kept, so that its lock does not go stale.
        """
        if self.digest:
            return LockedBase(image=self.name, digest=self.digest)
        if previous and self._is_same_image(previous):
            return previous.model_copy(update={"image": self.name})
        return LockedBase(image=self.name, id=self.image.id, content=self.image.content)

    def _is_same_image(self, entry: LockedBase) -> bool:
        if entry.id == self.image.id:
            return True
        return bool(entry.content) and entry.content == self.image.content
