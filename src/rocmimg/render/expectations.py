"""What the checks are to hold an image to."""

from __future__ import annotations

import json
from dataclasses import asdict, replace

from packaging.utils import is_normalized_name

from rocmimg.image.inventory import Inventory
from rocmimg.plan.model import Plan
from rocmimg.policy import load_policy
from rocmimg.probe.checks.catalogue import CHECKS, Phase
from rocmimg.probe.checks.model import Expected
from rocmimg.project.findings import Action
from rocmimg.project.rules import RequirementRules
from rocmimg.seal import constraints
from rocmimg.seal.files import Seal
from rocmimg.secrets import without_credentials


def stored(expected: Expected, inventory: Inventory) -> bytes:
    """Return the contents of expected.json."""
    return (json.dumps(asdict(expected) | {"prefix": inventory.prefix}, indent=1) + "\n").encode()


def for_stack_checks(plan: Plan, notice: str | None) -> Expected:
    """Return what the slow checks read, and no more, so that nothing else runs them again."""
    built = [component.name for component in plan.components]
    stack_checks = [check.id for check in CHECKS if check.phase is Phase.STACK]
    return Expected(
        rules=load_policy().probe_rules,
        arch=plan.arch,
        notice=notice,
        built=built,
        needs_flash_attn=plan.recipe.flash_attn in ("triton", "base") or "flash-attn" in built,
        skip=[name for name in stack_checks if name in plan.recipe.skip_checks],
    )


def for_image(plan: Plan, notice: str | None, seal: Seal) -> Expected:
    """Return all that is known of the finished image, for every check."""
    recipe = plan.recipe
    locked: dict[str, str | None] = dict(plan.versions)
    if alias := constraints.alias_version(plan.versions):
        locked[constraints.ALIAS] = alias
    locked |= dict.fromkeys(plan.needs.local)
    unlocked = [name for name in recipe.replaced_by_steps if name not in plan.versions]
    from_source = [package.name for package in plan.from_source]
    expected = for_stack_checks(plan, notice)
    if recipe.rehearsal:
        expected.rehearsal = without_credentials(recipe.rehearsal.command)
        expected.rehearsal_timeout = recipe.rehearsal.timeout
    return replace(
        expected,
        is_image=True,
        locked=locked,
        unlocked=unlocked,
        protected=sorted({*plan.protected, *recipe.replaced_by_steps}),
        base=plan.inventory.versions,
        built=[*expected.built, *from_source, *plan.needs.local, *unlocked],
        inherited_breaks=[[item.package, item.needs] for item in plan.inventory.breaks],
        declared_breaks=[list(pair) for pair in sorted(_declared_breaks(plan))],
        project=sorted(plan.needs.local),
        needed=sorted(plan.needs.root_names.intersection(plan.protected)),
        imports=recipe.imports,
        gpu_imports=recipe.gpu_imports,
        import_timeout=recipe.import_timeout,
        allow_cuda=recipe.allow_cuda,
        skip=recipe.skip_checks,
        seal=seal.expected,
    )


def _declared_breaks(plan: Plan) -> set[tuple[str, str]]:
    """Return the pairs of a package and a name that it may need in vain. "*" stands for any."""
    recipe = plan.recipe
    needs = plan.needs
    breaks = set(plan.lock.resolution.declared_breaks)

    rules = RequirementRules(recipe, markers=plan.inventory.markers)
    overruled = (
        *rules.dropped,
        *needs.excluded_by_project,
        *needs.overrides,
        *rules.recipe_overrides,
    )
    for name in overruled:
        breaks.add(("*", name))
    for name in (*rules.no_deps, *(entry.name for entry in needs.stated)):
        breaks.add((name, "*"))
    for component in plan.components:
        if component.entry.requires == []:
            breaks.add((component.name, "*"))
    # A setup.py cannot be pruned, so the project's metadata may still hold what was pruned.
    for finding in needs.findings:
        if finding.action is not Action.KEPT and is_normalized_name(finding.name):
            breaks.update((project, finding.name) for project in needs.local)
    return breaks
