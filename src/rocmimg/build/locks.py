"""Decides which lock binds a run: the committed one, the last run's, or none."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from rocmimg.build.order import Order
from rocmimg.errors import InputError, RefusedError
from rocmimg.plan.lock import Lock, Reuse, read_lock
from rocmimg.plan.model import Plan
from rocmimg.progress import Progress
from rocmimg.system import storage


@dataclass(frozen=True)
class Locks:
    """The locks as they were when a job began."""

    order: Order
    #: The user's own lock, unless there is none or --upgrade sets it aside.
    committed: Lock | None
    #: The committed lock, or else the last run's, so that versions move only when asked to.
    previous: Lock | None

    @classmethod
    def read(cls, order: Order, progress: Progress) -> Locks:
        """Read the lock that applies. Raises if --locked cannot be met."""
        options = order.options
        path = order.lock_path
        if options.locked and options.upgrade:
            raise InputError("--locked and --upgrade contradict each other", "Leave one out.")
        if options.locked and not path.exists():
            message = f"--locked was given, but there is no {path}"
            raise RefusedError(message, "Run `rocmimg lock` first.")
        if options.upgrade:
            return cls(order, None, None)
        if path.exists():
            committed = read_lock(path)
            return cls(order, committed, committed)
        return cls(order, None, _last_runs_lock(order, progress))

    @property
    def reuse(self) -> Reuse:
        """What the planner takes from these locks."""
        # With a date and no lock, the answer must not depend on what this machine built before.
        keep_versions = bool(self.committed) or not self.order.is_dated
        return Reuse(self.previous, self.order.options.locked, keep_versions, bool(self.committed))

    @property
    def base_digest(self) -> str | None:
        """The digest that the committed lock pins, if it is for this base."""
        if self.committed and self.committed.base.image == self.order.base_name:
            return self.committed.base.digest
        return None

    @property
    def is_repeatable(self) -> bool:
        """Whether the image's inputs are known without resolving."""
        return bool(self.committed or self.order.is_dated) and not self.order.options.upgrade

    def notes(self, plan: Plan) -> list[str]:
        """Return what the user should know about where the plan's versions came from."""
        if self.committed and self.committed != plan.lock:
            name = self.order.lock_path.name
            return [
                f"{name} is out of date, and was followed as far as it fits. Run `rocmimg lock`."
            ]
        if not self.committed and not plan.is_fresh and not self.order.is_dated:
            return ["The versions are those of the last run; --upgrade looks for newer ones."]
        return []

    def remember(self, lock: Lock) -> None:
        """Keep a run's answer in the cache, for the next run that has no committed lock."""
        if lock != self.previous:
            storage.write_text(_last_runs_path(self.order), lock.dumps())


def _last_runs_path(order: Order) -> Path:
    return storage.cache_dir("locks") / f"{order.key}.lock"


def _last_runs_lock(order: Order, progress: Progress) -> Lock | None:
    path = _last_runs_path(order)
    if not path.exists():
        return None
    try:
        last = read_lock(path)
    except InputError:
        progress.warn("The cached resolution is damaged, so everything is resolved again.")
        return None
    # A branch or an address may have moved on; a release cannot.
    releases = {name: pin for name, pin in last.sources.items() if "==" in name}
    return last.model_copy(update={"sources": releases})
