"""Finds the image behind a stack's name, and what its labels say about starting it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from rocmimg.engine import Engine
from rocmimg.errors import InputError, RefusedError, nearest
from rocmimg.image import labels
from rocmimg.image.model import Image
from rocmimg.image.names import local_name, moving_name
from rocmimg.image.reference import Reference
from rocmimg.image.registry_config import find_registry, require_registry
from rocmimg.launch.host import Host
from rocmimg.policy import load_policy
from rocmimg.progress import Progress
from rocmimg.recipe.load import load_target
from rocmimg.recipe.model import Run, Smoke
from rocmimg.registry.client import RemoteImage
from rocmimg.registry.pulling import find_published, pull_published
from rocmimg.system.formats import refuse_newer
from rocmimg.system.resources import builtin_recipes


@dataclass(frozen=True)
class Launch:
    name: str | None
    arch: str | None
    run: Run
    smoke: Smoke | None

    @classmethod
    def from_labels(cls, found: Mapping[str, str]) -> Launch:
        try:
            refuse_newer(int(found.get(labels.FORMAT, 1)), labels.FORMAT_VERSION, "the image")
            tables = json.loads(found.get(labels.LAUNCH, "{}"))
            smoke = Smoke.model_validate(tables["smoke"]) if "smoke" in tables else None
            return cls(
                found.get(labels.NAME),
                found.get(labels.ARCH),
                Run.model_validate(tables.get("run", {})),
                smoke,
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"the image's {labels.LAUNCH} label is damaged", "Build the image again."
            ) from error

    def require_arch(self, arch: str | None, image: str) -> None:
        if arch and self.arch and arch != self.arch:
            raise RefusedError(
                f"{image} was built for {self.arch}, not {arch}",
                f"Use the {arch} image of {self.name}.",
            )

    def gpu_count(self, smoke: bool, otherwise: int) -> int:
        return self.smoke.gpus if smoke and self.smoke else otherwise

    def command(self, given: tuple[str, ...], smoke: bool) -> list[str]:
        if not smoke:
            return list(given)
        if given or not self.smoke:
            raise InputError(
                "--smoke needs a recipe with [smoke], and no other command",
                "Give the command after --.",
            )
        return ["bash", "-euo", "pipefail", "-c", self.smoke.command]


def stack_name(target: str) -> str | None:
    """The image name that a TARGET stands for, or None if it already is an image's."""
    if target in builtin_recipes() or os.path.exists(target):
        return load_target(target).name
    return target if re.fullmatch(r"[a-z0-9._-]+", target) else None


def wanted_arch(flag: str | None, host: Host) -> str | None:
    return load_policy().arch(flag) if flag else host.arch()


def require_arch(arch: str | None) -> str:
    if arch is None:
        raise InputError(
            "there is no AMD GPU here to take the arch from", "Pass --arch, such as --arch gfx942."
        )
    return arch


def _only_arch_built(engine: Engine, name: str) -> str | None:
    built = [arch for arch in load_policy().gfx.arch if engine.inspect(local_name(name, arch))]
    return built[0] if len(built) == 1 else None


def find_image(
    engine: Engine,
    target: str,
    arch: str | None,
    registry_flag: str | None,
    progress: Progress,
    pull: bool = True,
) -> tuple[str, Image | None]:
    """A local build, else a published image. Without `pull`, the image is None when only the registry may have it."""
    candidates, name = [target], stack_name(target)
    if name:
        if name not in builtin_recipes() and (image := engine.inspect(name)) and not arch:
            return name, image
        registry, arch = (
            find_registry(registry_flag),
            require_arch(arch or _only_arch_built(engine, name)),
        )
        published = [str(moving_name(registry, name, arch))] if registry else []
        candidates = [local_name(name, arch), *[name] * (name not in builtin_recipes()), *published]
    for candidate in candidates:
        if image := engine.inspect(candidate):
            return candidate, image
    remote = Reference.parse(candidates[-1])
    if remote.is_local or candidates[-1] == name:
        hint = f"Build it with `rocmimg build {target} --arch {arch}`, or name a --registry that has it."
        raise InputError(
            f"there is no image of {target}.{nearest(target, set(builtin_recipes()) - {target})}",
            hint if name else "Build or load it first.",
        )
    if not pull:
        return candidates[-1], None
    return candidates[-1], engine.require(str(pull_published(engine, remote, progress)))


def published(name: str, progress: Progress) -> RemoteImage:
    reference = Reference.parse(name)
    if reference.is_local:
        raise InputError(
            f"a cluster cannot pull {name}", "Publish it with `rocmimg push`, and give that name."
        )
    return find_published(reference, progress)


def find_for_cluster(
    target: str, arch: str | None, registry_flag: str | None, progress: Progress
) -> tuple[str, Mapping[str, str]]:
    """A published image's name by digest, and its labels. No engine is needed."""
    stack = stack_name(target)
    name = (
        str(moving_name(require_registry(registry_flag), stack, require_arch(arch)))
        if stack
        else target
    )
    image = published(name, progress)
    return str(Reference.parse(name).at(image.digest)), image.labels
