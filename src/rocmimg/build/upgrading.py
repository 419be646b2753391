"""`lock --upgrade-package`: which pins of a lock are let go."""

from __future__ import annotations

from packaging.utils import canonicalize_name

from rocmimg.build.order import Order
from rocmimg.errors import InputError, did_you_mean
from rocmimg.plan.lock import Lock
from rocmimg.recipe.model import Source
from rocmimg.secrets import without_credentials


def unpinned(lock: Lock | None, order: Order) -> Lock:
    """Return the lock without the commits of the named sources. The resolver moves the rest."""
    if lock is None or order.options.locked:
        message = "--upgrade-package changes a lock, so it needs one and excludes --locked"
        raise InputError(message, "Run `rocmimg lock` first, and then again with that flag alone.")
    recipe = order.recipe
    sources: dict[str, Source | None] = {canonicalize_name(recipe.name): recipe.source}
    sources |= {component.name: component for component in recipe.components}
    packages = [package.name for package in lock.resolution.packages]
    pins = dict(lock.sources)
    for name in map(canonicalize_name, order.options.upgrade_packages):
        source = sources.get(name)
        if source and source.git:
            pins.pop(f"{without_credentials(source.git)}@{source.rev}", None)
        elif name not in packages:
            message = f"the lock has no {name} from an index.{did_you_mean(name, packages)}"
            hint = (
                f'To move a package of the base, write add = ["{name}>=VERSION"] in the recipe. '
                "One with an address moves with --upgrade."
            )
            raise InputError(message, hint)
    return lock.model_copy(update={"sources": pins})
