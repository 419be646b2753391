"""Looks past the first reason for a refusal, so that all of them can be reported at once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from rocmimg.errors import RefusedError, RocmimgError
from rocmimg.plan.inputs import PlanInputs
from rocmimg.plan.model import Plan
from rocmimg.plan.planner import make_plan
from rocmimg.plan.refusals import Obstacle, PlanRefusedError, Remedy
from rocmimg.progress import Progress
from rocmimg.recipe.merge import merge
from rocmimg.recipe.model import Recipe
from rocmimg.system.probe_runner import Environment

#: Each round is a whole plan.
MOST_ROUNDS = 8


def plan_or_report_everything(
    inputs: PlanInputs, environment: Environment, progress: Progress
) -> Plan:
    """Like `make_plan`, but a refusal also names what would be refused next.

    A resolver stops at its first conflict. So the best remedy of each obstacle is assumed, and
    the plan is made again, until it passes or meets an obstacle that has no remedy.
    """
    try:
        return make_plan(inputs, environment, progress)
    except PlanRefusedError as refusal:
        if inputs.reuse.frozen:
            raise
        obstacles = refusal.obstacles
    latest = obstacles
    for _ in range(MOST_ROUNDS):
        if not latest or not all(obstacle.remedies for obstacle in latest):
            break
        progress.step("Looking for further problems")
        best = [obstacle.remedies[0] for obstacle in latest]
        inputs = replace(inputs, recipe=with_remedies(inputs.recipe, best))
        latest = [
            new for new in _obstacles_of(inputs, environment, progress) if new not in obstacles
        ]
        obstacles = [*obstacles, *latest]
    raise PlanRefusedError(obstacles)


def _obstacles_of(
    inputs: PlanInputs, environment: Environment, progress: Progress
) -> list[Obstacle]:
    try:
        make_plan(inputs, environment, progress)
    except PlanRefusedError as refusal:
        return refusal.obstacles
    except RefusedError as refusal:
        return [Obstacle(str(refusal), refusal.hint)]
    except RocmimgError as error:
        return [Obstacle(f"once that is mended, {error}", error.hint)]
    return []


def with_remedies(recipe: Recipe, remedies: Iterable[Remedy]) -> Recipe:
    """Return the recipe with these lines added, as a recipe that extends it would add them."""
    for remedy in remedies:
        attribute = remedy.key.replace("-", "_")
        merged = merge({remedy.key: getattr(recipe, attribute)}, {remedy.key: list(remedy.entries)})
        recipe = recipe.model_copy(update={attribute: merged[remedy.key]})
    return recipe
