"""Decides what becomes of one requirement."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from rocmimg.policy import load_policy
from rocmimg.probe.requirements import satisfies
from rocmimg.project.findings import DROPPED, KEPT, NO_OBJECTION, OVERRIDDEN, Finding
from rocmimg.recipe.model import Recipe
from rocmimg.secrets import redact, without_credentials

_CUDA_LABEL = re.compile(r"\+cu(da)?\.?\d[\w.]*")


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def by_name(lines: Iterable[str]) -> dict[str, Requirement]:
    return {name_of(requirement): requirement for requirement in map(Requirement, lines)}


def shown(requirement: Requirement) -> str:
    """One spelling for each requirement, without its marker or credentials."""
    extras = (
        f"[{','.join(sorted(map(canonicalize_name, requirement.extras)))}]"
        if requirement.extras
        else ""
    )
    return (
        name_of(requirement)
        + extras
        + (f" @ {redact(requirement.url)}" if requirement.url else str(requirement.specifier))
    )


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    #: What stands in the pruned manifest.
    written: Requirement | None
    #: What the resolver is asked for.
    wanted: Requirement | None


@dataclass(frozen=True)
class Rules:
    recipe: Recipe
    #: The version and the supplier of everything that the base or a component provides. None: there is no base.
    provided: Mapping[str, tuple[str, str]] | None = None
    forced: dict[str, tuple[Requirement, str]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        for key, lines in (
            ("add", self.recipe.add),
            ("no-deps", self.recipe.no_deps),
            ("override", self.recipe.override),
        ):
            for name, requirement in by_name(lines).items():
                if requirement.specifier or requirement.url:
                    self.forced[name] = (requirement, key)

    @cached_property
    def for_building(self) -> Rules:
        """Build requirements go on a temporary path, so the recipe's pins for the image do not concern them."""
        return Rules(
            self.recipe.model_copy(update={"add": [], "no_deps": [], "override": []}), self.provided
        )

    @cached_property
    def no_deps(self) -> dict[str, Requirement]:
        return by_name(self.recipe.no_deps)

    @cached_property
    def dropped(self) -> dict[str, str]:
        """Names that the recipe takes out of the whole graph."""
        reasons = dict.fromkeys(self.recipe.drop, "the recipe drops it")
        reasons |= dict.fromkeys(self.recipe.remove, "the recipe removes it")
        return reasons | (
            {"flash-attn": 'the recipe has flash-attn = "none"'}
            if self.recipe.flash_attn == "none"
            else {}
        )

    def decide(self, requirement: Requirement) -> Verdict:
        name, policy = name_of(requirement), load_policy()

        def drop(reason: str, wanted: Requirement | None = None, warning: bool = False) -> Verdict:
            return Verdict(
                Finding(DROPPED, name, shown(requirement), reason, warning), None, wanted
            )

        if name in self.dropped:
            return drop(self.dropped[name])
        if self.provided is None and (why := policy.base_only(name)):
            return drop(f"left to the base: {why}")
        if self.provided and name in self.provided:
            version, supplier = self.provided[name]
            bare = changed(requirement, "")
            if name not in self.forced and not satisfies(
                version, changed(requirement, _public(requirement)), protected=True
            ):
                return drop(
                    f"{supplier} {version}, but the project asks for {requirement.specifier}",
                    bare,
                    warning=True,
                )
            return drop(f"{supplier} {version}", bare)
        if name in policy.cuda_only and name not in self.recipe.allow_cuda:
            return drop(policy.cuda_only[name])

        wanted, reason = requirement, ""
        if name in self.forced:
            forced, key = self.forced[name]
            wanted = changed(requirement, str(forced.specifier), forced.url)
            wanted.extras = requirement.extras | forced.extras
            reason = f"the recipe's `{key}` makes it {shown(wanted)}"
        elif _CUDA_LABEL.search(str(requirement.specifier)):
            wanted = changed(requirement, _public(requirement))
            reason = f"the label names a CUDA build, so it is {shown(wanted)}"
        if name in self.no_deps:
            # Left in the manifest, it would make `pip install -e .` fetch those dependencies after all.
            return Verdict(
                Finding(OVERRIDDEN, name, shown(requirement), "installed without its dependencies"),
                None,
                wanted,
            )
        if shown(wanted) == shown(requirement):
            return Verdict(
                Finding(KEPT, name, shown(requirement), NO_OBJECTION), requirement, requirement
            )
        written = changed(
            wanted, str(wanted.specifier), wanted.url and without_credentials(wanted.url)
        )
        return Verdict(Finding(OVERRIDDEN, name, shown(requirement), reason), written, wanted)


def changed(requirement: Requirement, specifier: str, url: str | None = None) -> Requirement:
    result = copy.copy(requirement)
    result.specifier, result.url = SpecifierSet(specifier), url
    return result


def _public(requirement: Requirement) -> str:
    return _CUDA_LABEL.sub("", str(requirement.specifier))
