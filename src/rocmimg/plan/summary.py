"""The findings that follow from a finished plan, rather than from one requirement."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from rocmimg.image.inventory import Inventory
from rocmimg.project.findings import Action, Finding
from rocmimg.project.need import by_name
from rocmimg.recipe.model import Recipe


def with_versions(
    findings: list[Finding], versions: Mapping[str, str], inventory: Inventory
) -> Iterator[Finding]:
    """Say of each undisputed requirement which version it got, unless another row explains it."""
    explained = {row.name for row in findings if row.action is Action.KEPT and not row.undisputed}
    in_base = inventory.versions
    for row in findings:
        if not row.undisputed:
            yield row
        elif row.name not in versions:
            yield replace(row, reason="part of the project", undisputed=False)
        elif row.name in explained:
            continue
        elif in_base.get(row.name) == versions[row.name]:
            yield replace(row, reason=f"the base has {versions[row.name]}")
        else:
            yield replace(row, reason=f"resolved to {versions[row.name]}")


def recipe_findings(recipe: Recipe, earlier: list[Finding]) -> Iterator[Finding]:
    """Yield a row for each `override`, and for each `drop` that no earlier row shows."""
    shown = {row.name for row in earlier if row.action in (Action.DROPPED, Action.OVERRIDDEN)}
    for name in recipe.drop:
        if name not in shown:
            reason = "the recipe drops it, wherever it is asked for"
            yield Finding(Action.DROPPED, name, name, reason)
    for name, need in by_name(recipe.override).items():
        reason = "the recipe's `override` overrules every package"
        yield Finding(Action.OVERRIDDEN, name, need.label, reason)


def base_findings(
    recipe: Recipe, base: Inventory, removed: list[str], versions: Mapping[str, str]
) -> Iterator[Finding]:
    """Yield a row for what is taken out of the base or replaced, and for what it already breaks."""
    for name in removed:
        reason = "a component or the project replaces it"
        if name in recipe.remove:
            reason = "the recipe removes it"
        subject = f"{name} {base.versions[name]} -> {versions.get(name, 'removed')}"
        yield Finding(Action.CHANGED, name, subject, reason)
    for name in recipe.replaced_by_steps:
        reason = "a shell step or a patch declares that it replaces it"
        yield Finding(Action.CHANGED, name, name, reason)
    for item in base.breaks:
        reason = f"already unmet in the base: {item}"
        yield Finding(Action.INHERITED, item.needs, item.requirement, reason)
