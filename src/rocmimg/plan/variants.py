"""Lets one build of a package stand for its variants, which would overwrite it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from packaging.version import Version

from rocmimg.plan.problem import Pin, Pins, Problem
from rocmimg.plan.refusals import Obstacle, PlanRefusedError, Remedy
from rocmimg.plan.stubs import stub_version
from rocmimg.plan.uv_output import NoSolutionError
from rocmimg.policy import load_policy
from rocmimg.project.findings import Action, Finding
from rocmimg.project.metadata import Metadata
from rocmimg.project.rules import RecipeKey


@dataclass(frozen=True)
class Clash:
    """Variants that a solution would install over the one that is to stay."""

    kept: str
    others: list[str]
    #: How the variants differ.
    difference: str

    def findings(self, pins: Pins) -> Iterator[Finding]:
        """Yield a warning for each variant that is left out."""
        version = pins[self.others[0]].public_version
        for name in self.others:
            reason = (
                f"{self.kept} {version} stands for it, as both write the same files; "
                f'{self.difference}. remove = ["{self.kept}"] takes {name} instead'
            )
            yield Finding(Action.OVERRIDDEN, name, name, reason, warning=True)


def find_clashes(added: Collection[str], in_base: Collection[str]) -> Iterator[Clash]:
    """Yield a clash for each package that a solution adds a second variant of."""
    for variants in load_policy().runtime.variants:
        present = [name for name in variants.names if name in in_base]
        new = [name for name in variants.names if name in added and name not in in_base]
        kept = next(iter(present + new), None)
        others = [name for name in new if name != kept]
        if kept and others:
            yield Clash(kept, others, variants.difference)


def settle(
    clash: Clash, problem: Problem, pins: Pins, solve: Callable[[Problem], dict[str, Pin]]
) -> tuple[Problem, dict[str, Pin]]:
    """Return a problem in which stubs answer for the other variants, and its solution.

    They all get one version: the kept variant's if that suits everyone, or else one of theirs.
    """
    kept = pins[clash.kept].version if clash.kept in pins else problem.preferences[clash.kept]
    candidates = [kept, *(pins[name].version for name in clash.others)]
    for version in dict.fromkeys(Version(candidate).public for candidate in candidates):
        stubs = [Metadata(name, stub_version(version, fixed=True), []) for name in clash.others]
        exact = [f"{stub.name}=={stub.version}" for stub in stubs]
        attempt = replace(
            problem,
            roots=[*problem.roots, f"{clash.kept}=={version}", *exact],
            stubs=[*problem.stubs, *stubs],
        )
        try:
            return attempt, solve(attempt)
        except NoSolutionError:
            continue
    others = " and ".join(clash.others)
    message = (
        f"{others} would overwrite {clash.kept}, and no one version suits all that ask for them"
    )
    remedies = [
        Remedy(RecipeKey.DROP, tuple(clash.others)),
        Remedy(RecipeKey.REMOVE, (clash.kept,)),
    ]
    raise PlanRefusedError([Obstacle(message, "Choose one", remedies)])
