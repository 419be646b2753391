"""Refused plans, and the changes to a recipe that would get past them."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from rocmimg.errors import RefusedError
from rocmimg.policy import load_policy
from rocmimg.project.rules import RecipeKey


@dataclass(frozen=True)
class Remedy:
    """Entries to add to one of the recipe's lists. It prints as a line of a recipe."""

    key: RecipeKey
    entries: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.key} = {json.dumps(self.entries)}"


class PlanRefusedError(RefusedError):
    """A refusal that a change to the recipe can answer. Any one of `remedies` is enough."""

    def __init__(self, message: str, hint: str, remedies: Sequence[Remedy]) -> None:
        super().__init__(message, hint)
        self.remedies = list(remedies)


def stale_lock(what: str) -> RefusedError:
    """Make the error for a lock that --locked cannot follow."""
    hint = "Run `rocmimg lock` and commit it, or build without --locked."
    return RefusedError(f"the lock is out of date: {what}", hint)


def unwanted_names(allowed: Collection[str]) -> list[str]:
    """Return the names that must not come from the index, less those that are `allowed`.

    The resolver is told that they have no dependencies, so that it neither downloads those nor
    backtracks through them. A solution that holds one of these names is then refused.
    """
    policy = load_policy()
    return sorted({*policy.base_only_names, *policy.cuda_only}.difference(allowed))


def refuse_unwanted(
    added: Iterable[str], chain_to: Callable[[str], str], allow_cuda: Collection[str]
) -> None:
    """Refuse if any of the names would bring a CUDA build. `chain_to` says who asks for one."""
    policy = load_policy()
    problems = {}
    advice = "Drop it, or what needs it"
    for name in added:
        if reason := policy.base_only(name):
            problems[name] = f"{chain_to(name)}: the base has no {name}, and {reason}"
            advice = "Choose a base that has it, build it as a component, or go without it"
        elif name in policy.cuda_only and name not in allow_cuda:
            problems[name] = f"{chain_to(name)}: {policy.cuda_only[name]}"
    if problems:
        remedy = Remedy(RecipeKey.DROP, tuple(problems))
        raise PlanRefusedError("\n".join(problems.values()), f"{advice}: {remedy}", [remedy])
