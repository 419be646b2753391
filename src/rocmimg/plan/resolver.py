"""Solves a problem with uv, or takes the answer from the lock."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from rocmimg.errors import RefusedError
from rocmimg.plan.lock import Lock, LockedPackage, Resolution
from rocmimg.plan.uv import Pin, Problem, Uv
from rocmimg.policy import load_policy
from rocmimg.secrets import without_credentials
from rocmimg.system import storage


def stale_lock(what: str) -> RefusedError:
    return RefusedError(
        f"the lock is out of date: {what}",
        "Run `rocmimg lock` and commit it, or build without --locked.",
    )


def inputs_digest(target: Sequence[str], problem: Problem) -> str:
    """Stored in locks, so it must outlast releases: a new field counts only when set, and the policy's lists never."""
    index = problem.index and without_credentials(problem.index)
    leaves = sorted(set(problem.leaves).difference(unwanted_names(())))
    stubs = [(stub.name, stub.version, stub.requires) for stub in problem.stubs]
    fields = vars(problem) | {"preferences": None, "index": index, "leaves": leaves, "stubs": stubs}
    return storage.digest(target, {name: value for name, value in fields.items() if value})


@dataclass
class Resolver:
    uv: Uv
    cutoff: datetime.date | None
    previous: Lock | None = None
    #: Refuse rather than resolve anything afresh.
    frozen: bool = False
    #: Where the problem has changed, still prefer the previous versions.
    keep_versions: bool = True
    #: Whether anything was resolved rather than reused.
    asked_index: bool = False
    _answers: dict[str, Resolution] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._answers = {
            answer.inputs: answer for answer in (self.previous.resolutions if self.previous else ())
        }

    @property
    def preferred(self) -> Resolution:
        return (
            self.previous.resolution
            if self.previous and self.keep_versions
            else Resolution(inputs="")
        )

    def remembered(
        self, what: str, problem: Problem, solve: Callable[[], Resolution]
    ) -> Resolution:
        """The lock's answer to this very problem, or else a new one."""
        inputs = inputs_digest(self.uv.target, problem)
        if inputs not in self._answers:
            if self.frozen:
                raise stale_lock(f"{what} changed")
            self.asked_index = True
            self._answers[inputs] = solve().model_copy(update={"inputs": inputs})
        return self._answers[inputs]

    def locked(self, pins: Mapping[str, Pin], problem: Problem) -> list[LockedPackage]:
        """What has to be installed, with the hashes of the files that suit the base."""
        added = additions(pins, problem)
        named = without_credentials(problem.index).rstrip("/") if problem.index else None
        releases = self.uv.releases(
            (f"{name}=={pin.version}" for name, pin in added.items()), problem.index, self.cutoff
        )
        packages = []
        for name, release in sorted(releases.items()):
            files = release.wheels or list(filter(None, [release.sdist]))
            if not files or not all(file.sha256 for file in files):
                raise RefusedError(
                    f"the index gives no SHA-256 for {name} {release.version}",
                    "Use an index that does.",
                )
            package = LockedPackage(
                name=name,
                version=release.version,
                kind="wheel" if release.wheels else "sdist",
                hashes=sorted(str(file.sha256) for file in files),
            )
            if named and without_credentials(added[name].index or "").rstrip("/") == named:
                package = package.model_copy(
                    update={"index": named, "url": without_credentials(files[0].url)}
                )
            packages.append(package)
        return packages


def additions(pins: Mapping[str, Pin], problem: Problem) -> dict[str, Pin]:
    stubs = {stub.name: stub.version for stub in problem.stubs}
    return {name: pin for name, pin in pins.items() if stubs.get(name) != pin.version}


def unwanted_names(allowed: Collection[str]) -> list[str]:
    """Made leaves, so that the resolver neither downloads their dependencies nor backtracks through them."""
    policy = load_policy()
    return sorted({*policy.base_only_names, *policy.cuda_only}.difference(allowed))


def refuse_unwanted(
    added: Collection[str], chain: Callable[[str], str], allow_cuda: Collection[str]
) -> None:
    policy, problems, ways_out = load_policy(), [], {}
    for name in added:
        if why := policy.base_only(name):
            problems.append(f"{chain(name)}: the base has no {name}, and {why}")
            ways_out[name] = "Choose a base that has it, build it as a component, or go without it"
        elif name in policy.cuda_only and name not in allow_cuda:
            problems.append(f"{chain(name)}: {policy.cuda_only[name]}")
            ways_out[name] = "Drop it, or what needs it"
    if problems:
        names = ", ".join(f'"{name}"' for name in ways_out)
        raise RefusedError(
            "\n".join(problems), f"{max(ways_out.values(), key=len)}: drop = [{names}]"
        )
