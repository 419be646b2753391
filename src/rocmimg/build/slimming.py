"""Moves a plan onto the slimmed copy of its base."""

from __future__ import annotations

from dataclasses import replace

from rocmimg.build.planning import Planned, add_torch
from rocmimg.engine import Engine
from rocmimg.image.base import Base
from rocmimg.inspection.environments import ImageEnvironment
from rocmimg.inspection.inventory import take_inventory
from rocmimg.progress import Progress
from rocmimg.slim.images import slim_image


def on_slim_base(planned: Planned, engine: Engine, progress: Progress) -> Planned:
    """Slim the base, unless that is done, and return the plan as it is to be built there.

    The plan itself is made on the full base, so the lock does not depend on slimming. Only the
    inventory changes, and with it what the checks expect.
    """
    order = planned.order
    plan = planned.plan
    image = slim_image(engine, planned.base.image, order.base_name, order.arch, progress)
    base = Base(order.base_name, image, None)
    environment = ImageEnvironment(engine, image, f"{order.base_name}, slimmed")
    inventory = take_inventory(environment, progress)
    if plan.lock.torch:
        environment = add_torch(order, base, inventory, plan.lock.torch, engine, progress)
        inventory = take_inventory(environment, progress)
    gone = plan.inventory.distributions.keys() - inventory.distributions.keys()
    plan = replace(
        plan,
        inventory=inventory,
        versions={name: version for name, version in plan.versions.items() if name not in gone},
        protected=[name for name in plan.protected if name not in gone],
        removed=[name for name in plan.removed if name not in gone],
    )
    return replace(planned, plan=plan, slim_base=base)
