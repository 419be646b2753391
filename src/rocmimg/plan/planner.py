"""Makes the Plan: everything that a build will do, decided and explained before anything is built."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from rocmimg.environments import Environment
from rocmimg.errors import InputError, RefusedError, nearest
from rocmimg.inventory import Inventory
from rocmimg.plan import constraints, findings
from rocmimg.plan.components import (
    PlannedComponent,
    patch_file,
    plan_component,
    require_declared_replacements,
    settle_flash_attn,
)
from rocmimg.plan.findings import Finding
from rocmimg.plan.lock import Lock, LockedBase, Resolution
from rocmimg.plan.packages import Package, Workshop, is_wheel
from rocmimg.plan.resolve import Job
from rocmimg.plan.resolver import Resolver, additions, refuse_unwanted, stale_lock
from rocmimg.plan.rules import Rules, by_name, shown
from rocmimg.plan.stubs import make_stubs, with_aliases
from rocmimg.plan.uv import NoSolutionError, Problem
from rocmimg.plan.wants import Collector, Wants
from rocmimg.policy import load_policy
from rocmimg.probe.requirements import satisfies
from rocmimg.recipe.model import Recipe
from rocmimg.recipe.sources import Fetcher, unpacked
from rocmimg.recipe.tree import Tree
from rocmimg.secrets import without_credentials

FORMAT = 1
WORKSPACE = "/workspace"


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    arch: str
    #: The base, before anything is taken out of it.
    inventory: Inventory
    lock: Lock
    #: The project's tree, or its wheel.
    source: Tree | Path
    wants: Wants
    components: list[PlannedComponent]
    #: Dependencies that have to be built, or that come from an address.
    from_source: list[Package]
    #: What is uninstalled from the base first.
    removed: list[str]
    #: Every package of the finished image, but for the project's own.
    versions: dict[str, str]
    protected: list[str]
    findings: list[Finding]
    #: Whether the index was consulted, rather than an earlier answer.
    is_fresh: bool

    @property
    def constraints(self) -> str:
        return constraints.constraints_text(self.versions, self.protected)

    @property
    def project_root(self) -> str:
        return f"{WORKSPACE}/{self.recipe.name}"

    @property
    def workdir(self) -> str:
        return str(PurePosixPath(self.project_root, self.recipe.source.subdirectory if self.recipe.source else ""))

    @property
    def replaced_by_steps(self) -> list[str]:
        return replaced_by_steps(self.recipe)

    def expand(self, text: str) -> str:
        """Fill in a recipe's placeholders. Any other braces are text."""
        values = {"arch": self.arch, "site-packages": self.inventory.site_packages, "workdir": self.workdir}
        return re.sub(r"(?<!\$)\{(arch|site-packages|workdir)\}", lambda match: values[match[1]], text)

    def to_json(self) -> dict[str, Any]:
        rows = {
            action.replace("-", "_"): [asdict(row) for row in self.findings if row.action == action]
            for action in findings.ACTIONS
        }
        return {
            "format": FORMAT,
            "name": self.recipe.name,
            "arch": self.arch,
            "base": self.lock.base.model_dump(),
            "python": self.inventory.markers["python_full_version"],
            "protected": {name: self.versions[name] for name in self.protected},
            **rows,
            "manifest_changes": [
                {"file": file, "place": place, **asdict(change)}
                for file, pruned in self.wants.pruned.items()
                for place, change in pruned.changes
            ],
            "packages": {package.name: package.version for package in self.lock.resolution.packages},
        }


def plan_torch(recipe: Recipe, resolver: Resolver) -> Resolution:
    """What turns a base without torch into one with it."""
    assert recipe.torch
    stubs = make_stubs(resolver.uv.inventory, {}, [], {})
    preferences = {stub.name: stub.version for stub in stubs}
    problem = Problem(
        recipe.torch.packages,
        preferences=preferences,
        stubs=stubs,
        leaves=list(load_policy().cuda_only),
        exclude_newer=resolver.cutoff,
        index=recipe.torch.index,
        wheels_only=True,
    )
    index = without_credentials(recipe.torch.index)

    def solve() -> Resolution:
        try:
            pins = resolver.uv.solve(problem)
        except NoSolutionError as error:
            raise RefusedError(f"{index} cannot supply [torch]:\n{error}", "Correct `packages` or `index`.") from error
        packages = resolver.locked(pins, problem)
        elsewhere = [
            package.name for package in packages if not package.index or package.name in load_policy().cuda_only
        ]
        refuse_unwanted(elsewhere, lambda name: f"{index} -> {name}", ())
        rows = [
            Finding(findings.ADDED, name, f"{name} {pin.version}", "for [torch], then part of the base")
            for name, pin in additions(pins, problem).items()
        ]
        return Resolution(inputs="", packages=packages, findings=rows)

    return resolver.remembered("[torch]", problem, solve)


def make_plan(
    recipe: Recipe,
    arch: str,
    base: LockedBase,
    environment: Environment,
    resolver: Resolver,
    fetcher: Fetcher,
    torch: Resolution | None = None,
) -> Plan:
    """`resolver` carries the base's inventory, and `environment` runs build backends in the base."""
    whole_base = resolver.uv.inventory
    whole_base.require_rocm(base.image)
    recipe, notes = settle_flash_attn(recipe, whole_base)
    require_declared_replacements(recipe, whole_base)
    _require_installed(recipe.keep, whole_base, notes)
    gone = {*recipe.remove, *(name for component in recipe.components for name in component.replaces)}
    inventory = whole_base.without(gone)
    inventory.require_arch(arch, base.image)

    workshop = Workshop(resolver, fetcher, environment, _rules(recipe, inventory, []), arch)
    source = _project_source(recipe, workshop)
    components = [plan_component(component, workshop, source) for component in recipe.components]
    workshop.rules = _rules(recipe, inventory, components)
    assert recipe.source
    wants = Collector(workshop).collect(source, recipe.source.subdirectory)
    # An image that we built can be a base: the project's older copy in it is not to be protected.
    if outdated := set(wants.local).intersection(inventory.distributions):
        gone |= _outdated_copies(outdated, inventory)
        inventory = whole_base.without(gone)
        workshop.rules = _rules(recipe, inventory, components)
    _require_harmless(recipe, workshop.rules)
    resolver.uv = replace(resolver.uv, inventory=inventory)
    resolution = Job(workshop, wants, [component.metadata for component in components]).run()

    sdists = [
        workshop.release(locked.name, locked.version, locked.hashes[0])
        for locked in resolution.packages
        if locked.kind == "sdist"
    ]
    from_source = sdists + [package for package, _ in wants.direct.values()]
    for package in (*(component.package for component in components), *from_source, *wants.local.values()):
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
    if resolver.frozen and resolver.previous:
        _require_same(resolver.previous, lock)

    versions = inventory.versions | {package.name: package.version for package in resolution.packages}
    versions |= {
        package.name: str(package.version) for package in (*from_source, *(entry.package for entry in components))
    }
    removed = sorted(gone.intersection(whole_base.distributions))
    rows = [
        *notes,
        *_with_versions(wants.findings, versions, inventory),
        *(component.finding for component in components),
    ]
    rows += [
        *_base_findings(recipe, whole_base, removed, versions, rows),
        *resolution.findings,
        *(torch.findings if torch else ()),
    ]
    protected = sorted({*inventory.protected(recipe.keep), *(component.recipe.name for component in components)})
    return Plan(
        recipe,
        arch,
        whole_base,
        lock,
        source,
        wants,
        components,
        from_source,
        removed,
        versions,
        protected,
        rows,
        resolver.asked_index,
    )


def replaced_by_steps(recipe: Recipe) -> list[str]:
    return sorted({name for steps in (recipe.shell, recipe.patches) for step in steps for name in step.replaces})


def project_tree(tree: Tree, recipe: Recipe) -> Tree:
    # The lock describes the image, so it is not part of the source.
    locks = [f"{recipe.name}-gfx*.lock", f"{recipe.name}-gfx*.constraints.txt"] if tree.live else []
    return replace(tree, exclude=[*recipe.exclude, *locks])


def _rules(recipe: Recipe, inventory: Inventory, components: list[PlannedComponent]) -> Rules:
    built = {component.metadata.name: component.metadata.version for component in components}
    versions = with_aliases({name: inventory.versions[name] for name in inventory.protected(recipe.keep)} | built)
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
        [patch_file(patch, tree) for patch in recipe.patches if not patch.component and not patch.directory]
    )


def _outdated_copies(names: set[str], inventory: Inventory) -> set[str]:
    for name in names:
        if load_policy().base_only(name) or inventory.distributions[name].rocm:
            raise RefusedError(
                f"the project would replace the base's {name}", f'If you mean that, set remove = ["{name}"].'
            )
    return names


def _require_installed(keep: list[str], inventory: Inventory, notes: list[Finding]) -> None:
    for name in keep:
        if name not in inventory.distributions:
            reason = f"`keep` names it, but the base has none.{nearest(name, inventory.distributions)}"
            notes.append(Finding(findings.KEPT, name, name, reason, warning=True))


def _require_harmless(recipe: Recipe, rules: Rules) -> None:
    for key, lines in (("add", recipe.add), ("no-deps", recipe.no_deps), ("override", recipe.override)):
        for name, requirement in by_name(lines).items():
            if rules.provided and name in rules.provided:
                version, supplier = rules.provided[name]
                if requirement.url or not satisfies(version, requirement, protected=True):
                    hint = f'Choose another base, or build it as a component with replaces = ["{name}"].'
                    raise RefusedError(
                        f"`{key}` asks for {shown(requirement)}, but {supplier} {version}, which is protected", hint
                    )
            elif key != "override" and name in load_policy().cuda_only and name not in recipe.allow_cuda:
                raise RefusedError(
                    f"`{key}` asks for {name}: {load_policy().cuda_only[name]}",
                    "Remove it, or list it in `allow-cuda`.",
                )


def _require_same(old: Lock, new: Lock) -> None:
    if (old.name, old.arch) != (new.name, new.arch):
        raise InputError(f"the lock is for {old.name} on {old.arch}", "Name the right one with --lock.")
    if (old.base.digest, old.base.id) != (new.base.digest, new.base.id):
        raise stale_lock(f"it was made for another base ({old.base.image}, {old.base.digest or old.base.id})")
    if unpinned := [name for name, pin in new.sources.items() if old.sources.get(name) != pin]:
        raise stale_lock(f"it does not pin {unpinned[0]}")


def _with_versions(rows: list[Finding], versions: Mapping[str, str], inventory: Inventory) -> Iterator[Finding]:
    explained = {row.name for row in rows if row.action == findings.KEPT and row.reason != findings.NO_OBJECTION}
    for row in rows:
        if row.reason != findings.NO_OBJECTION:
            yield row
        elif row.name not in versions:
            yield replace(row, reason="part of the project")
        elif row.name not in explained:
            in_base = inventory.versions.get(row.name) == versions[row.name]
            yield replace(
                row, reason=f"the base has {versions[row.name]}" if in_base else f"resolved to {versions[row.name]}"
            )


def _base_findings(
    recipe: Recipe, base: Inventory, removed: list[str], versions: Mapping[str, str], rows: list[Finding]
) -> Iterator[Finding]:
    mentioned = {row.name for row in rows if row.action in (findings.DROPPED, findings.OVERRIDDEN)}
    for name in recipe.drop:
        if name not in mentioned:
            yield Finding(findings.DROPPED, name, name, "the recipe drops it, wherever it is asked for")
    for name, requirement in by_name(recipe.override).items():
        yield Finding(findings.OVERRIDDEN, name, shown(requirement), "the recipe's `override` overrules every package")
    for name in removed:
        reason = "the recipe removes it" if name in recipe.remove else "a component or the project replaces it"
        yield Finding(
            findings.CHANGED, name, f"{name} {base.versions[name]} -> {versions.get(name, 'removed')}", reason
        )
    for name in replaced_by_steps(recipe):
        yield Finding(findings.CHANGED, name, name, "a shell step or a patch declares that it replaces it")
    for item in base.breaks:
        yield Finding(findings.INHERITED, item.needs, item.requirement, f"already unmet in the base: {item}")
