"""Gathers what the planner needs from the engine, and runs it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rocmimg.build.locks import Locks
from rocmimg.build.order import Order
from rocmimg.build.runner import Runner
from rocmimg.engine import Engine
from rocmimg.image import labels
from rocmimg.image.base import Base
from rocmimg.image.inventory import Inventory
from rocmimg.inspection.base import current_digest, obtain_base, pinned_for_build
from rocmimg.inspection.environments import ImageEnvironment
from rocmimg.inspection.inventory import take_inventory
from rocmimg.plan.inputs import BaseFacts, PlanInputs
from rocmimg.plan.lock import Resolution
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
    #: Set once a plan with `slim` has been moved onto the slimmed base.
    slim_base: Base | None = None

    @property
    def built_on(self) -> Base:
        """The image that the Dockerfile starts from."""
        return self.slim_base or self.base


def plan_order(order: Order, locks: Locks, engine: Engine, progress: Progress) -> Planned:
    """Pull and inventory the base, and plan on it.

    A base without torch is first given one, in an image of its own.
    """
    digest = order.options.base_digest or locks.base_digest
    if digest is None and order.options.upgrade:
        digest = current_digest(engine, order.base_name, progress)
    base = obtain_base(engine, order.base_name, progress, digest)
    labels.refuse_failed_build(base.image.labels)
    labels.refuse_other_slim_arch(base.image.labels, order.arch, order.base_name)
    environment = ImageEnvironment(engine, base.image, order.base_name)
    locked_base = base.locked(locks.committed.base if locks.committed else None)
    facts = BaseFacts(locked_base, take_inventory(environment, progress))
    inputs = PlanInputs(order.recipe, order.arch, facts, order.settings, locks.reuse)
    if order.recipe.torch and "torch" not in facts.inventory.distributions:
        torch = plan_torch(inputs)
        environment = add_torch(order, base, facts.inventory, torch, engine, progress)
        facts = BaseFacts(locked_base, take_inventory(environment, progress), torch)
        inputs = replace(inputs, base=facts)
    plan = plan_or_report_everything(inputs, environment, progress)
    locks.remember(plan.lock)
    return Planned(order, locks, base, plan)


def add_torch(
    order: Order,
    base: Base,
    inventory: Inventory,
    torch: Resolution,
    engine: Engine,
    progress: Progress,
) -> ImageEnvironment:
    """Build the base with the recipe's [torch] packages, and return that image's environment."""
    assert order.recipe.torch
    uv = Uv(order.settings, inventory)
    context = render_torch_base(base, torch, order.recipe.torch.index, uv)
    runner = Runner(engine, order, progress)
    with pinned_for_build(base, engine), runner.context(context, "torch") as build:
        with_torch = engine.require(build({}))
    return ImageEnvironment(engine, with_torch, f"{order.base_name} with torch")
