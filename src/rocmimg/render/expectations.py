"""What the checks are to hold an image to."""

from __future__ import annotations

import json
from dataclasses import asdict

from rocmimg.image.inventory import Inventory
from rocmimg.plan.model import Plan
from rocmimg.policy import load_policy
from rocmimg.probe.checks.catalogue import CHECKS
from rocmimg.probe.checks.model import Expected
from rocmimg.project.findings import Action
from rocmimg.project.need import by_name
from rocmimg.seal import constraints
from rocmimg.seal.files import Seal


def stored(expected: Expected, inventory: Inventory) -> bytes:
    return (json.dumps(asdict(expected) | {"prefix": inventory.prefix}, indent=1) + "\n").encode()


def for_stack_checks(plan: Plan, notice: str | None) -> Expected:
    """Only what the slow checks read, so that nothing else makes them run again."""
    built = [component.name for component in plan.components]
    return Expected(
        rules=load_policy().probe_rules,
        arch=plan.arch,
        notice=notice,
        built=built,
        needs_flash_attn=plan.recipe.flash_attn in ("triton", "base") or "flash-attn" in built,
        skip=[
            check.id
            for check in CHECKS
            if check.phase == "stack" and check.id in plan.recipe.skip_checks
        ],
    )


def for_image(plan: Plan, notice: str | None, seal: Seal) -> Expected:
    recipe, expected = plan.recipe, for_stack_checks(plan, notice)
    alias = constraints.alias_version(plan.versions)
    expected.locked = {
        **plan.versions,
        **({constraints.ALIAS: alias} if alias else {}),
        **dict.fromkeys(plan.needs.local),
    }
    expected.unlocked = [
        name for name in plan.recipe.replaced_by_steps if name not in plan.versions
    ]
    expected.protected = sorted({*plan.protected, *plan.recipe.replaced_by_steps})
    expected.base = plan.inventory.versions
    expected.built = [
        *expected.built,
        *(package.name for package in plan.from_source),
        *plan.needs.local,
        *expected.unlocked,
    ]
    expected.inherited_breaks = [[item.package, item.needs] for item in plan.inventory.breaks]
    expected.declared_breaks = [list(pair) for pair in sorted(_declared_breaks(plan))]
    expected.imports, expected.gpu_imports = recipe.imports, recipe.gpu_imports
    expected.allow_cuda, expected.skip, expected.seal = (
        recipe.allow_cuda,
        recipe.skip_checks,
        seal.expected,
    )
    return expected


def _declared_breaks(plan: Plan) -> set[tuple[str, str]]:
    recipe, wants = plan.recipe, plan.needs
    overruled = {
        *recipe.drop,
        *recipe.remove,
        *wants.excluded_by_project,
        *wants.overrides,
        *by_name(recipe.override),
    }
    overruled |= {"flash-attn"} if recipe.flash_attn == "none" else set()
    alone = {
        *by_name(recipe.no_deps),
        *(entry.name for entry in plan.components if entry.entry.requires == []),
    }
    # A setup.py cannot be pruned, so the project's metadata may still hold what was dropped or overridden.
    pruned = {
        (project, row.name)
        for project in wants.local
        for row in wants.findings
        if row.action is not Action.KEPT
    }
    return {
        *plan.lock.resolution.declared_breaks,
        *pruned,
        *(("*", name) for name in overruled),
        *((name, "*") for name in alone),
    }
