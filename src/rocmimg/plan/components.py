"""Turns a recipe's components into packages, and decides about flash-attn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocmimg.errors import InputError, RefusedError
from rocmimg.image.inventory import Inventory
from rocmimg.plan.packages import Package, Workshop, is_wheel, open_package, require_python
from rocmimg.policy import load_policy
from rocmimg.project.findings import BUILT, KEPT, Finding
from rocmimg.project.manifest import Metadata
from rocmimg.recipe.model import Component, Patch, Recipe
from rocmimg.secrets import without_credentials
from rocmimg.sources.fetch import unpacked
from rocmimg.sources.tree import Tree
from rocmimg.system.textfiles import inside

FLASH_ATTN = "flash-attn"


@dataclass(frozen=True)
class PlannedComponent:
    recipe: Component
    package: Package
    metadata: Metadata

    @property
    def finding(self) -> Finding:
        source = self.recipe
        revision = self.package.payload.revision if isinstance(self.package.payload, Tree) else None
        origin = (
            source.git
            or source.url
            or source.pypi
            or source.in_source
            or Path(source.path or "").name
        )
        reason = f"a component, from {without_credentials(origin)}" + (
            f" at {revision[:12]}" if revision else ""
        )
        return Finding(BUILT, source.name, f"{source.name} {self.metadata.version}", reason)


def settle_flash_attn(recipe: Recipe, inventory: Inventory) -> tuple[Recipe, list[Finding]]:
    """Spell out what `flash-attn = "triton"` means on this base."""
    build, in_base = load_policy().build, inventory.distributions.get(FLASH_ATTN)
    own = any(component.name == FLASH_ATTN for component in recipe.components)
    if recipe.flash_attn == "base" and not in_base and not own:
        raise RefusedError(
            'the recipe has flash-attn = "base", and the base has none',
            'Set flash-attn = "triton".',
        )
    if recipe.flash_attn != "triton":
        return recipe, []
    if in_base and in_base.rocm and not own:
        reason = "the base's is compiled, so it is kept and the Triton backend is not switched on"
        return recipe, [
            Finding(KEPT, FLASH_ATTN, f"{FLASH_ATTN} {in_base.version}", reason, warning=True)
        ]
    stock = [] if in_base or own else [Component.model_validate(build.triton_flash_attn)]
    changes = {
        "components": stock + recipe.components,
        "env": build.triton_flash_attn_env | recipe.env,
    }
    return recipe.model_copy(update=changes), []


def require_declared_replacements(recipe: Recipe, inventory: Inventory) -> None:
    slot = load_policy().triton_names
    gone = {
        *recipe.remove,
        *(name for component in recipe.components for name in component.replaces),
    }
    for component in recipe.components:
        for name in slot if component.name in slot else [component.name]:
            if name in inventory.distributions and name not in gone:
                message = f"the component {component.name} would replace the base's {name} {inventory.versions[name]}"
                raise RefusedError(message, f'If you mean that, give it replaces = ["{name}"].')


def patch_file(patch: Patch, project: Tree | Path) -> Path:
    if patch.file:
        return Path(patch.file)
    if not isinstance(project, Tree):
        raise InputError("`in-source` cannot be used when the source is a wheel", "Use `file`.")
    return inside(project.root / str(patch.in_source), project.root)


def plan_component(
    component: Component, workshop: Workshop, project: Tree | Path
) -> PlannedComponent:
    patches: Sequence[Path] = [
        patch_file(patch, project)
        for patch in workshop.rules.recipe.patches
        if patch.component == component.name
    ]
    if component.in_source:
        # Its own tree, so that editing the rest of the project does not rebuild it.
        folder = patch_file(Patch.model_validate({"in-source": component.in_source}), project)
        assert isinstance(project, Tree)
        payload: Tree | Path = (
            folder if folder.is_file() else Tree(folder, component.in_source, live=project.live)
        )
    else:
        payload = workshop.fetch(component, prefer_wheel=not (patches or component.editable))
    if patches or component.editable:
        if is_wheel(payload):
            raise InputError(
                f"{component.name} is a wheel, which cannot be patched or editable",
                "Patch its `directory` instead.",
            )
        payload = (payload if isinstance(payload, Tree) else unpacked(payload)).patched(patches)

    package = open_package(payload, component.subdirectory)
    markers = workshop.resolver.uv.inventory.markers
    require_python(component.name, package.requires_python, markers)
    env = {
        **package.env,
        **{name: value.replace("{arch}", workshop.arch) for name, value in component.env.items()},
    }
    if component.version and "SETUPTOOLS_SCM_PRETEND_VERSION" in package.env:
        env["SETUPTOOLS_SCM_PRETEND_VERSION"] = component.version
    build_requires = [*package.build_requires, *component.build_requires]
    found_name, package = (
        package.name,
        replace(package, name=component.name, env=env, build_requires=build_requires),
    )
    version = component.version or package.version
    if version and component.requires is not None:
        metadata = Metadata(found_name or component.name, version, component.requires)
    else:
        metadata = workshop.metadata(package, component.name)
        require_python(
            component.name, metadata.requires_python, markers
        )  # a setup.py tells only now
        requires = metadata.requires if component.requires is None else component.requires
        metadata = replace(metadata, version=version or metadata.version, requires=requires)
    if metadata.name != component.name:
        raise InputError(
            f"the source of the component {component.name} holds {metadata.name}",
            "Correct `name` or `subdirectory`.",
        )
    if (
        package.static
        and component.version
        and package.static.version.partition("+")[0] != component.version.partition("+")[0]
    ):
        raise InputError(
            f"{component.name} is {package.static.version}, not the declared {component.version}",
            "Correct `version`.",
        )
    return PlannedComponent(component, replace(package, version=metadata.version), metadata)
