"""What our images are called."""

from __future__ import annotations

from rocmimg.image.reference import Reference


def local_name(name: str, arch: str) -> str:
    return f"localhost/rocmimg/{name}:{arch}"


def moving_name(registry: str, name: str, arch: str) -> Reference:
    return Reference.parse(f"{registry}/{name}:{arch}")


def published_names(
    registry: str, name: str, arch: str, inputs: str
) -> tuple[Reference, Reference]:
    """The immutable tag and the moving one."""
    return Reference.parse(f"{registry}/{name}:{arch}-{inputs[:16]}"), moving_name(
        registry, name, arch
    )
