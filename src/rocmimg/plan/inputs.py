"""Everything that planning may depend on, as frozen values."""

from __future__ import annotations

from dataclasses import dataclass

from rocmimg.image.base import LockedBase
from rocmimg.image.inventory import Inventory
from rocmimg.plan.lock import Lock, Resolution
from rocmimg.plan.resolver import Resolver
from rocmimg.plan.uv import Uv
from rocmimg.recipe.model import Recipe
from rocmimg.system.index_settings import HostSettings


@dataclass(frozen=True)
class BaseFacts:
    """What the planner knows of a base. It is plain data, so it need not come from an engine."""

    #: How the lock names the base.
    locked: LockedBase
    inventory: Inventory
    #: What the recipe's [torch] table added to the base. The inventory already holds it.
    torch: Resolution | None = None


@dataclass(frozen=True)
class Reuse:
    """How far an earlier answer binds the next one."""

    #: Its commits, its hashes and its answers to unchanged questions are kept.
    previous: Lock | None = None
    #: Refuse rather than resolve anything afresh.
    frozen: bool = False
    #: Where a question has changed, still prefer the previous versions.
    keep_versions: bool = True


@dataclass(frozen=True)
class PlanInputs:
    """The same inputs give the same plan, for as long as the index and the sources stay as they are."""

    recipe: Recipe
    arch: str
    base: BaseFacts
    settings: HostSettings
    reuse: Reuse = Reuse()

    def new_resolver(self) -> Resolver:
        """A resolver for the whole base, which has answered nothing yet."""
        uv = Uv(self.settings, self.base.inventory)
        reuse = self.reuse
        return Resolver(
            uv, self.recipe.exclude_newer, reuse.previous, reuse.frozen, reuse.keep_versions
        )
