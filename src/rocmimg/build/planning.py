"""Gathers what the planner needs from the engine, and runs it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rocmimg.build.locks import Locks
from rocmimg.build.order import Order
from rocmimg.build.runner import Runner
from rocmimg.engine import Engine
from rocmimg.image import labels
from rocmimg.image.base import Base
from rocmimg.inspection.base import current_digest, obtain_base, pinned_for_build
from rocmimg.inspection.environments import ImageEnvironment
from rocmimg.inspection.inventory import take_inventory
from rocmimg.plan.inputs import BaseFacts, PlanInputs
from rocmimg.plan.mending import plan_or_report_everything
from rocmimg.plan.model import Plan
from rocmimg.plan.torch_index import plan_torch
from rocmimg.plan.uv import Uv
from rocmimg.progress import Progress
from rocmimg.render.dockerfile import render_torch_base


@dataclass(frozen=True)
class Planned:
    """A plan, with the order, the locks and the base that it was made from."""

    order: Order
    locks: Locks
    base: Base
    plan: Plan


def plan_order(order: Order, locks: Locks, engine: Engine, progress: Progress) -> Planned:
    """Pull and inventory the base, and plan on it.

    A base without torch is first given one, in an image of its own.
    """
    digest = order.options.base_digest or locks.base_digest
    if digest is None and order.options.upgrade:
        digest = current_digest(engine, order.base_name, progress)
    base = obtain_base(engine, order.base_name, progress, digest)
    labels.refuse_failed_build(base.image.labels)
    environment = ImageEnvironment(engine, base.image, order.base_name)
    locked_base = base.locked(locks.committed.base if locks.committed else None)
    facts = BaseFacts(locked_base, take_inventory(environment, progress))
    inputs = PlanInputs(order.recipe, order.arch, facts, order.settings, locks.reuse)
    if order.recipe.torch and "torch" not in facts.inventory.distributions:
        torch = plan_torch(inputs)
        uv = Uv(order.settings, facts.inventory)
        context = render_torch_base(base, torch, order.recipe.torch.index, uv)
        runner = Runner(engine, order, progress)
        with pinned_for_build(base, engine), runner.context(context, "torch") as build:
            with_torch = engine.require(build({}))
        environment = ImageEnvironment(engine, with_torch, f"{order.base_name} with torch")
        facts = BaseFacts(locked_base, take_inventory(environment, progress), torch)
        inputs = replace(inputs, base=facts)
    plan = plan_or_report_everything(inputs, environment, progress)
    locks.remember(plan.lock)
    return Planned(order, locks, base, plan)
