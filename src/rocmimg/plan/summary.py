"""The findings that follow from a finished plan, rather than from one requirement."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from rocmimg.image.inventory import Inventory
from rocmimg.plan.model import replaced_by_steps
from rocmimg.project import findings
from rocmimg.project.findings import Finding
from rocmimg.project.rules import by_name, shown
from rocmimg.recipe.model import Recipe


def with_versions(
    rows: list[Finding], versions: Mapping[str, str], inventory: Inventory
) -> Iterator[Finding]:
    explained = {
        row.name
        for row in rows
        if row.action == findings.KEPT and row.reason != findings.NO_OBJECTION
    }
    for row in rows:
        if row.reason != findings.NO_OBJECTION:
            yield row
        elif row.name not in versions:
            yield replace(row, reason="part of the project")
        elif row.name not in explained:
            in_base = inventory.versions.get(row.name) == versions[row.name]
            yield replace(
                row,
                reason=f"the base has {versions[row.name]}"
                if in_base
                else f"resolved to {versions[row.name]}",
            )


def base_findings(
    recipe: Recipe,
    base: Inventory,
    removed: list[str],
    versions: Mapping[str, str],
    rows: list[Finding],
) -> Iterator[Finding]:
    mentioned = {row.name for row in rows if row.action in (findings.DROPPED, findings.OVERRIDDEN)}
    for name in recipe.drop:
        if name not in mentioned:
            yield Finding(
                findings.DROPPED, name, name, "the recipe drops it, wherever it is asked for"
            )
    for name, requirement in by_name(recipe.override).items():
        yield Finding(
            findings.OVERRIDDEN,
            name,
            shown(requirement),
            "the recipe's `override` overrules every package",
        )
    for name in removed:
        reason = (
            "the recipe removes it"
            if name in recipe.remove
            else "a component or the project replaces it"
        )
        yield Finding(
            findings.CHANGED,
            name,
            f"{name} {base.versions[name]} -> {versions.get(name, 'removed')}",
            reason,
        )
    for name in replaced_by_steps(recipe):
        yield Finding(
            findings.CHANGED, name, name, "a shell step or a patch declares that it replaces it"
        )
    for item in base.breaks:
        yield Finding(
            findings.INHERITED, item.needs, item.requirement, f"already unmet in the base: {item}"
        )
