"""What a job was asked for: the recipe with the flags laid over it, and the host's settings."""

from __future__ import annotations

import datetime
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocmimg.build.options import Options
from rocmimg.image.reference import Reference
from rocmimg.policy import load_policy
from rocmimg.recipe.load import Target, source_from_flag
from rocmimg.recipe.model import Recipe
from rocmimg.system import storage
from rocmimg.system.index_settings import HostSettings


@dataclass(frozen=True)
class Order:
    """One target on one arch. It is settled before any engine, lock or index is asked."""

    target: Target
    arch: str
    options: Options
    recipe: Recipe
    settings: HostSettings
    #: Whether the day of `exclude-newer` is over. Until then, more can be uploaded within it.
    is_dated: bool

    @classmethod
    def from_options(cls, target: Target, arch: str, options: Options) -> Order:
        """Lay the options over the target's recipe. Raises `InputError` if that is invalid."""
        arch = load_policy().arch(arch)
        changes: dict[str, Any] = {
            "extras": list(options.extras),
            "skip-checks": list(options.skip_checks),
        }
        if options.base:
            changes["base"] = options.base
        if options.source:
            changes["source"] = source_from_flag(options.source)
        if options.no_exclude_newer:
            changes["reset"] = ["exclude-newer"]
        recipe = target.for_arch(arch, changes)
        for name in (str(recipe.base), *options.tags):
            Reference.parse(name)
        today = datetime.datetime.now(datetime.timezone.utc).date()
        is_dated = recipe.exclude_newer is not None and recipe.exclude_newer < today
        return cls(target, arch, options, recipe, HostSettings.discover(), is_dated)

    @property
    def base_name(self) -> str:
        """The base, as the recipe or the user wrote it."""
        return str(self.recipe.base)

    @property
    def lock_path(self) -> Path:
        """Where the user's own lock is, or would be written."""
        return self.options.lock or self.target.home / f"{self.recipe.name}-{self.arch}.lock"

    @property
    def key(self) -> str:
        """Names this order's entries in the cache: the last run's lock, the context and the log."""
        distinguishing = (
            self.target.label,
            self.recipe.name,
            self.arch,
            self.base_name,
            self.settings.indexes,
        )
        return storage.digest(*distinguishing, self.is_dated)[:16]

    def leaving_out(self, folder: Path) -> Order:
        """Return the same order, with this folder excluded if it is inside the project."""
        assert self.recipe.source
        source = self.recipe.source.path
        if source is None or not folder.resolve().is_relative_to(source):
            return self
        pattern = f"/{folder.resolve().relative_to(source)}/"
        recipe = self.recipe.model_copy(update={"exclude": [*self.recipe.exclude, pattern]})
        return replace(self, recipe=recipe)
