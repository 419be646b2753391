"""Keeps the resolver's answers, so that a problem which a lock has answered is not solved again."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Mapping, Sequence

from rocmimg.errors import RefusedError
from rocmimg.plan.lock import LockedPackage, Resolution, Reuse
from rocmimg.plan.problem import Pin, Problem, Release
from rocmimg.plan.refusals import stale_lock, unwanted_names
from rocmimg.plan.uv import Uv
from rocmimg.secrets import without_credentials
from rocmimg.system import storage


def problem_digest(target: Sequence[str], problem: Problem) -> str:
    """Hash a problem, for the Python and platform that `target` names.

    Locks store this hash, so it must stay the same in later releases. A new field of `Problem`
    therefore counts only when it is set, and the policy's lists of names never count.
    """
    fields = vars(problem) | {
        "preferences": None,
        "index": problem.index and without_credentials(problem.index),
        "leaves": sorted(set(problem.leaves).difference(unwanted_names(()))),
        "stubs": [(stub.name, stub.version, stub.requires) for stub in problem.stubs],
    }
    return storage.digest(target, {name: value for name, value in fields.items() if value})


class Answers:
    """The resolutions of one planning run, beginning with those of the previous lock."""

    def __init__(self, uv: Uv, cutoff: datetime.date | None, reuse: Reuse) -> None:
        self.uv = uv
        #: The recipe's `exclude-newer`.
        self.cutoff = cutoff
        #: Whether anything was resolved rather than reused.
        self.asked_index = False
        self._reuse = reuse
        self._by_digest: dict[str, Resolution] = {}
        if reuse.previous:
            self._by_digest = {answer.inputs: answer for answer in reuse.previous.resolutions}

    @property
    def preferred(self) -> Resolution:
        """The resolution whose versions a new one keeps where it can. It may be empty."""
        if self._reuse.previous and self._reuse.keep_versions:
            return self._reuse.previous.resolution
        return Resolution(inputs="")

    def reuse_or_solve(
        self, what: str, problem: Problem, solve: Callable[[], Resolution]
    ) -> Resolution:
        """Return the lock's answer to this very problem, or else call `solve` for a new one.

        With --locked a new answer is refused, and the message says that `what` changed.
        """
        digest = problem_digest(self.uv.target, problem)
        if digest not in self._by_digest:
            if self._reuse.frozen:
                raise stale_lock(f"{what} changed")
            self.asked_index = True
            self._by_digest[digest] = solve().model_copy(update={"inputs": digest})
        return self._by_digest[digest]

    def locked_packages(self, pins: Mapping[str, Pin], problem: Problem) -> list[LockedPackage]:
        """Return what has to be installed, with the hashes of the files that suit the base."""
        added = problem.additions(pins)
        exact = [f"{name}=={pin.version}" for name, pin in added.items()]
        releases = self.uv.releases(exact, problem.index, self.cutoff)
        packages = []
        for name, release in sorted(releases.items()):
            named_index = _plain(problem.index)
            if named_index != _plain(added[name].index):
                named_index = None
            packages.append(_locked(name, release, named_index))
        return packages


def _plain(index: str | None) -> str | None:
    return without_credentials(index).rstrip("/") if index else None


def _locked(name: str, release: Release, named_index: str | None) -> LockedPackage:
    files = release.wheels or release.sdists
    if not files or not all(file.sha256 for file in files):
        message = f"the index gives no SHA-256 for {name} {release.version}"
        raise RefusedError(message, "Use an index that does.")
    return LockedPackage(
        name=name,
        version=release.version,
        kind="wheel" if release.wheels else "sdist",
        hashes=sorted(str(file.sha256) for file in files),
        index=named_index,
        url=without_credentials(files[0].url) if named_index else None,
    )
