"""Makes the Plan."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from rocmimg.errors import InputError, RefusedError, nearest
from rocmimg.image.inventory import Inventory
from rocmimg.plan.components import (
    PlannedComponent,
    patch_file,
    plan_component,
    require_declared_replacements,
    settle_flash_attn,
)
from rocmimg.plan.inputs import PlanInputs
from rocmimg.plan.lock import Lock
from rocmimg.plan.model import Plan
from rocmimg.plan.packages import Workshop, is_wheel, require_python
from rocmimg.plan.resolve import Solver
from rocmimg.plan.resolver import stale_lock
from rocmimg.plan.stubs import with_aliases
from rocmimg.plan.summary import base_findings, with_versions
from rocmimg.plan.wants import Collector
from rocmimg.policy import load_policy
from rocmimg.probe.requirements import satisfies
from rocmimg.progress import Progress
from rocmimg.project import findings
from rocmimg.project.findings import Finding
from rocmimg.project.rules import Rules, by_name, shown
from rocmimg.recipe.load import RECIPE_FILE
from rocmimg.recipe.model import Recipe
from rocmimg.sources.fetch import Fetcher, unpacked
from rocmimg.sources.tree import Tree
from rocmimg.system.probe_runner import Environment


def make_plan(inputs: PlanInputs, environment: Environment, progress: Progress) -> Plan:
    """Decide everything that a build will do. `environment` runs build backends in the base.

    No argument is changed: the resolver and the fetcher are made here, and what they found is in the plan.
    """
    recipe, arch = inputs.recipe, inputs.arch
    base, whole_base, torch = inputs.base.locked, inputs.base.inventory, inputs.base.torch
    previous = inputs.reuse.previous
    resolver = inputs.new_resolver()
    fetcher = Fetcher(inputs.settings, progress, previous.sources if previous else {})
    whole_base.require_rocm(base.image)
    recipe, notes = settle_flash_attn(recipe, whole_base)
    require_declared_replacements(recipe, whole_base)
    _require_installed(recipe.keep, whole_base, notes)
    gone = {
        *recipe.remove,
        *(name for component in recipe.components for name in component.replaces),
    }
    inventory = whole_base.without(gone)
    inventory.require_code_for(arch, base.image)

    workshop = Workshop(resolver, fetcher, environment, _rules(recipe, inventory, []), arch)
    source = _project_source(recipe, workshop)
    components = [plan_component(component, workshop, source) for component in recipe.components]
    workshop = replace(workshop, rules=_rules(recipe, inventory, components))
    assert recipe.source
    wants = Collector(workshop).collect(source, recipe.source.subdirectory)
    # An image that we built can be a base: the project's older copy in it is not to be protected.
    if outdated := set(wants.local).intersection(inventory.distributions):
        gone |= _outdated_copies(outdated, inventory)
        inventory = whole_base.without(gone)
        workshop = replace(workshop, rules=_rules(recipe, inventory, components))
    _require_harmless(recipe, workshop.rules)
    resolver.uv = replace(resolver.uv, inventory=inventory)
    resolution = Solver(workshop, wants, [component.metadata for component in components]).run()

    sdists = [
        workshop.release(locked.name, locked.version, locked.hashes[0])
        for locked in resolution.packages
        if locked.kind == "sdist"
    ]
    for package, metadata in wants.direct.values():
        require_python(package.name, metadata.requires_python, inventory.markers)
    from_source = sdists + [package for package, _ in wants.direct.values()]
    for package in (
        *(component.package for component in components),
        *from_source,
        *wants.local.values(),
    ):
        if package.system:
            workshop.build_requirements(package, package.name)
    lock = Lock(
        name=recipe.name,
        arch=arch,
        base=base,
        sources=fetcher.pins,
        torch=torch,
        resolution=resolution,
        builds=workshop.builds,
    )
    if inputs.reuse.frozen and previous:
        _require_same(previous, lock)

    versions = inventory.versions | {
        package.name: package.version for package in resolution.packages
    }
    versions |= {
        package.name: str(package.version)
        for package in (*from_source, *(entry.package for entry in components))
    }
    removed = sorted(gone.intersection(whole_base.distributions))
    rows = [
        *notes,
        *with_versions(wants.findings, versions, inventory),
        *(component.finding for component in components),
    ]
    rows += [
        *base_findings(recipe, whole_base, removed, versions, rows),
        *resolution.findings,
        *(torch.findings if torch else ()),
    ]
    protected = sorted(
        {*inventory.protected(recipe.keep), *(component.recipe.name for component in components)}
    )
    torch_is_new = torch is not None and torch != (previous.torch if previous else None)
    return Plan(
        recipe=recipe,
        arch=arch,
        inventory=whole_base,
        lock=lock,
        source=source,
        wants=wants,
        components=components,
        from_source=from_source,
        removed=removed,
        versions=versions,
        protected=protected,
        findings=rows,
        is_fresh=resolver.asked_index or torch_is_new,
    )


def project_tree(tree: Tree, recipe: Recipe) -> Tree:
    # These describe the image, so they are not part of the source. A recipe may also hold an address's password.
    ours = (
        [f"/{RECIPE_FILE}", f"{recipe.name}-gfx*.lock", f"{recipe.name}-gfx*.constraints.txt"]
        if tree.live
        else []
    )
    return replace(tree, exclude=[*recipe.exclude, *ours])


def _rules(recipe: Recipe, inventory: Inventory, components: list[PlannedComponent]) -> Rules:
    built = {component.metadata.name: component.metadata.version for component in components}
    versions = with_aliases(
        {name: inventory.versions[name] for name in inventory.protected(recipe.keep)} | built
    )
    return Rules(
        recipe,
        {
            name: (version, "a component builds" if name in built else "the base provides")
            for name, version in versions.items()
        },
    )


def _project_source(recipe: Recipe, workshop: Workshop) -> Tree | Path:
    assert recipe.source
    payload = workshop.fetch(recipe.source, prefer_wheel=False)
    if is_wheel(payload):
        return payload
    tree = project_tree(payload if isinstance(payload, Tree) else unpacked(payload), recipe)
    return tree.patched(
        [
            patch_file(patch, tree)
            for patch in recipe.patches
            if not patch.component and not patch.directory
        ]
    )


def _outdated_copies(names: set[str], inventory: Inventory) -> set[str]:
    for name in names:
        if load_policy().base_only(name) or inventory.distributions[name].rocm:
            raise RefusedError(
                f"the project would replace the base's {name}",
                f'If you mean that, set remove = ["{name}"].',
            )
    return names


def _require_installed(keep: list[str], inventory: Inventory, notes: list[Finding]) -> None:
    for name in keep:
        if name not in inventory.distributions:
            reason = (
                f"`keep` names it, but the base has none.{nearest(name, inventory.distributions)}"
            )
            notes.append(Finding(findings.KEPT, name, name, reason, warning=True))


def _require_harmless(recipe: Recipe, rules: Rules) -> None:
    for key, lines in (
        ("add", recipe.add),
        ("no-deps", recipe.no_deps),
        ("override", recipe.override),
    ):
        for name, requirement in by_name(lines).items():
            if rules.provided and name in rules.provided:
                version, supplier = rules.provided[name]
                if requirement.url or not satisfies(version, requirement, protected=True):
                    hint = f'Choose another base, or build it as a component with replaces = ["{name}"].'
                    raise RefusedError(
                        f"`{key}` asks for {shown(requirement)}, but {supplier} {version}, which is protected",
                        hint,
                    )
            elif (
                key != "override"
                and name in load_policy().cuda_only
                and name not in recipe.allow_cuda
            ):
                raise RefusedError(
                    f"`{key}` asks for {name}: {load_policy().cuda_only[name]}",
                    "Remove it, or list it in `allow-cuda`.",
                )


def _require_same(old: Lock, new: Lock) -> None:
    if (old.name, old.arch) != (new.name, new.arch):
        raise InputError(
            f"the lock is for {old.name} on {old.arch}", "Name the right one with --lock."
        )
    if (old.base.digest, old.base.id) != (new.base.digest, new.base.id):
        raise stale_lock(
            f"it was made for another base ({old.base.image}, {old.base.digest or old.base.id})"
        )
    if unpinned := [name for name, pin in new.sources.items() if old.sources.get(name) != pin]:
        raise stale_lock(f"it does not pin {unpinned[0]}")
