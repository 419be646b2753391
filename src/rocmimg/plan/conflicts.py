"""Explains why there is no acceptable solution, and tries out recipe lines that would give one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace

from rocmimg.errors import BuildError, RefusedError
from rocmimg.plan import stubs
from rocmimg.plan.context import Context
from rocmimg.plan.needs import ProjectNeeds
from rocmimg.plan.problem import Pins, Problem
from rocmimg.plan.refusals import PlanRefusedError, Remedy
from rocmimg.plan.uv_output import NoSolutionError
from rocmimg.project.need import Need
from rocmimg.project.rules import RecipeKey

Solve = Callable[[Problem], Pins]


def chain_to(name: str, pins: Pins, needs: ProjectNeeds, project_name: str) -> str:
    """Describe a shortest way from the project, or from a package of the base, to `name`."""
    root_names = needs.root_names
    chains = deque([[name]])
    seen = {name}
    while chains:
        chain = chains.popleft()
        parents = pins[chain[0]].via
        if chain[0] in root_names or not parents:
            start = project_name if chain[0] in root_names else "the base"
            steps = [f"{step} {pins[step].version}" for step in chain[:-1]]
            return " -> ".join([start, *steps, name]).replace(stubs.LABEL, "")
        chains.extend([parent, *chain] for parent in parents if parent not in seen)
        seen.update(parents)
    return name


def explain_conflict(
    context: Context, needs: ProjectNeeds, problem: Problem, error: NoSolutionError, solve: Solve
) -> PlanRefusedError:
    """Return uv's own account of a conflict, with the recipe lines that were seen to resolve it."""
    fixed_names = context.rules.fixed_versions.keys()
    remedies = []
    for key, name in _worth_trying(error.names, needs, fixed_names):
        try:
            pins = solve(_loosened(problem, key, name))
        except (RefusedError, BuildError):  # that line does not help
            continue
        if name in pins:
            entry = name if name in fixed_names else f"{name}=={pins[name].public_version}"
            remedies.append(Remedy(key, (entry,)))

    python = context.markers["python_full_version"]
    account = error.account.replace(stubs.LABEL, "")
    message = f"nothing satisfies the requirements on this base (Python {python}):\n{account}"
    hint = "Use the recipe's `add`, `override` or `drop`, or choose another base."
    if remedies:
        hint = f"In the recipe, this resolves: {' or '.join(map(str, remedies))}"
    return PlanRefusedError(message, hint, remedies)


def _worth_trying(
    names: list[str], needs: ProjectNeeds, fixed_names: Collection[str]
) -> list[tuple[RecipeKey, str]]:
    """Choose a few of the names in a conflict, since each try is a whole resolution."""
    with_a_range = {root.name for root in needs.roots if root.specifier}
    fixed = [name for name in names if name in fixed_names]
    pinned = [name for name in names if name in with_a_range and name not in fixed]
    others = [name for name in names if name not in fixed and name not in pinned]
    tries = [(RecipeKey.ADD, name) for name in pinned[:3]]
    tries += [(RecipeKey.OVERRIDE, name) for name in (*fixed[:2], *others[-3:])]
    return tries


def _loosened(problem: Problem, key: RecipeKey, name: str) -> Problem:
    """Let `name` have any version: against the project's range, or against everyone's."""
    if key is RecipeKey.OVERRIDE:
        return replace(problem, overrides=[*problem.overrides, name])
    roots = []
    for need in map(Need.parse, problem.roots):
        roots.append(str(need.from_index() if need.name == name else need))
    return replace(problem, roots=roots)
