"""Builds a context, labels the image with the checks that did not run, and tags it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from rocmimg.build.runner import Runner
from rocmimg.image import labels
from rocmimg.image.base import Base
from rocmimg.image.report import Report
from rocmimg.inspection.reports import note_own_build, read_image_report
from rocmimg.plan.model import Plan
from rocmimg.render.context import BuildContext
from rocmimg.render.dockerfile import render_rehearsal
from rocmimg.system import storage


def build_checked(
    runner: Runner, plan: Plan, context: BuildContext, tags: Sequence[str]
) -> tuple[str, Report]:
    """Build and tag an image, and return its id and its report.

    A failed step or check raises before anything is tagged. A label cannot come from a step of the
    same build, so the label of unrun checks is guessed. If the report shows that the guess was
    wrong, the image is built again from the cache, and the right value is kept for the next time.
    """
    guess = _likely_not_checked(plan)
    key = f"{runner.order.key}-{storage.digest(guess)[:8]}"
    memory = storage.cache_dir("locks") / f"{key}.not-checked"
    if memory.exists():
        guess = ",".join(re.findall(r"[\w-]+", memory.read_text("ascii", "ignore")))
    with runner.context(context) as build:

        def build_and_rehearse(not_checked: str) -> str:
            extra_labels = {labels.NOT_CHECKED: not_checked}
            image = build(extra_labels)
            if _must_rehearse_apart(runner, plan):
                return _rehearse_apart(runner, plan, image, extra_labels)
            return image

        image = build_and_rehearse(guess)
        report = read_image_report(runner.engine, image)
        actual = ",".join(report.not_checked)
        if actual != guess:
            storage.write_text(memory, actual)
            image = build_and_rehearse(actual)
        for tag in tags:
            runner.engine.tag(image, tag)
    note_own_build(image)
    return image, report


def _must_rehearse_apart(runner: Runner, plan: Plan) -> bool:
    if not plan.recipe.rehearsal or "rehearsal" in plan.recipe.skip_checks:
        return False
    return not (runner.engine.isolates_steps or runner.order.options.builder)


def _rehearse_apart(
    runner: Runner, plan: Plan, image_id: str, extra_labels: Mapping[str, str]
) -> str:
    """Run the rehearsal in a build of its own, since an old engine gives all steps one network."""
    checked = Base(image_id, runner.engine.require(image_id), None)
    runner.engine.tag(image_id, checked.pinned)
    try:
        return runner.build_offline(render_rehearsal(checked, plan), extra_labels)
    finally:
        runner.engine.untag(checked.pinned)


def _likely_not_checked(plan: Plan) -> str:
    likely = set(plan.recipe.skip_checks)
    if plan.recipe.gpu_imports:
        likely.add("gpu-imports")
    if not plan.inventory.kernel_data:
        likely.add("kernel-data")
    if "flash-attn" not in plan.versions:
        likely.add("flash-attn")
    return ",".join(sorted(likely))
