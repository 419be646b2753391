"""Pushes, pulls and lists by TARGET, which is a stack, a recipe, a project folder or an image's own name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocmimg.engine import find_engine
from rocmimg.image.names import local_name, moving_name
from rocmimg.image.reference import Reference, names_a_registry
from rocmimg.image.registry_config import find_registry, require_registry
from rocmimg.launch.host import Host
from rocmimg.launch.images import require_arch, stack_name, wanted_arch
from rocmimg.policy import load_policy
from rocmimg.progress import Progress
from rocmimg.publish.publishing import push
from rocmimg.registry.pulling import list_published


def push_target(
    target: str,
    arch: str | None,
    registry: str | None,
    engine: str | None,
    progress: Progress,
    *,
    moving_tag: bool,
) -> list[str]:
    """Publish a local image, and return its published names. With no registry set, one in its own name serves."""
    stack = stack_name(target)
    name = local_name(stack, _arch_or_hosts(arch)) if stack else target
    destination = find_registry(registry) if names_a_registry(name) else require_registry(registry)
    own_tags = [] if destination else [name]
    return push(find_engine(engine), name, destination, progress, own_tags, moving_tag)


def name_to_pull(target: str, tag: str | None, arch: str | None, registry: str | None) -> Reference:
    """The published name of a target: its immutable `tag` if one is given, or else its arch's moving tag."""
    if stack := stack_name(target):
        return moving_name(require_registry(registry), stack, tag or _arch_or_hosts(arch))
    return Reference.parse(target)


def published_tags(
    target: str, archs: Sequence[str], registry: str | None, progress: Progress
) -> tuple[Reference, list[dict[str, Any]]]:
    """A target's repository, and the images in it that are for these archs, or for any if none is given."""
    stack = stack_name(target)
    wanted = [load_policy().arch(arch) for arch in archs]
    repository = Reference.parse(f"{require_registry(registry)}/{stack}" if stack else target)
    found = list_published(repository, progress)
    return repository, [entry for entry in found if not wanted or entry["arch"] in wanted]


def _arch_or_hosts(arch: str | None) -> str:
    return require_arch(wanted_arch(arch, Host()))
