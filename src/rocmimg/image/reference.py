"""Image names."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from rocmimg.errors import InputError

DOCKER_HUB = "docker.io"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
# The docker SDK splits names but does not validate them, and importing it costs more than a cached build takes.
_REFERENCE = re.compile(
    r"(?:(?P<registry>(?:localhost|[A-Za-z0-9][A-Za-z0-9-]*(?:\.[A-Za-z0-9-]+)+)(?::\d+)?|[A-Za-z0-9][\w-]*:\d+)/)?"
    rf"(?P<repository>{_PART}(?:/{_PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @classmethod
    def parse(cls, text: str) -> Reference:
        if not (match := _REFERENCE.fullmatch(text)):
            raise InputError(
                f"{text!r} is not an image name",
                "Write [HOST/]NAME[:TAG], with NAME in lower case.",
            )
        registry = (match["registry"] or DOCKER_HUB).replace(f"index.{DOCKER_HUB}", DOCKER_HUB)
        official = registry == DOCKER_HUB and "/" not in match["repository"]
        return cls(
            registry, "library/" * official + match["repository"], match["tag"], match["digest"]
        )

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    @property
    def is_local(self) -> bool:
        """localhost/ with no port is the convention for an image that is in no registry."""
        return self.registry == "localhost"

    def at(self, digest: str) -> Reference:
        return replace(self, tag=None, digest=digest)

    def __str__(self) -> str:
        return (
            self.name
            + (f":{self.tag}" if self.tag else "")
            + (f"@{self.digest}" if self.digest else "")
        )


def names_a_registry(name: str) -> bool:
    """Only a host that is written out counts, so that nothing goes to Docker Hub by default."""
    match = _REFERENCE.fullmatch(name)
    return not Reference.parse(name).is_local and bool(match and match["registry"])
