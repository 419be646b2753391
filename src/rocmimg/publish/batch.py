"""Builds many images side by side, and carries on past a failure."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmimg.build import identity
from rocmimg.build.job import Job
from rocmimg.build.options import Options
from rocmimg.build.runner import log_path
from rocmimg.errors import InputError, RocmimgError, ServiceError
from rocmimg.image.names import published_names
from rocmimg.image.reference import Reference
from rocmimg.image.report import CheckFailedError, CheckResult, Report
from rocmimg.inspection.base import obtain
from rocmimg.policy import load_policy
from rocmimg.probe.vocabulary import Status
from rocmimg.progress import Progress
from rocmimg.recipe.load import Target, load_target
from rocmimg.system import process
from rocmimg.system.crashes import as_reportable
from rocmimg.system.resources import builtin_recipes

BUILT, PUSHED, SKIPPED, FAILED = "built", "pushed", "skipped", "failed"


@dataclass
class Outcome:
    name: str
    arch: str
    status: str = FAILED
    seconds: float = 0
    id: str | None = None
    tags: Sequence[str] = field(default_factory=list)
    report: Report | None = None
    log: Path | None = None
    error: RocmimgError | None = None

    @property
    def report_for_ci(self) -> Report | None:
        """A build that failed outside the checks must not look like an empty, green suite."""
        if self.error is None or (self.report and self.report.failed):
            return self.report
        return Report(
            [
                *(self.report.checks if self.report else ()),
                CheckResult("build", Status.FAILED, str(self.error)),
            ]
        )

    def to_json(self) -> dict[str, Any]:
        report = self.report.to_json() if self.report else {"checks": [], "notice": None}
        error = self.error and self.error.to_json()
        plain = {key: getattr(self, key) for key in ("name", "arch", "status", "id", "tags")}
        log = str(self.log) if self.log else None
        return plain | {
            "seconds": round(self.seconds, 1),
            "log": log,
            "error": error,
            "checks": report["checks"],
            "notice": report["notice"],
        }


def expand(
    targets: Sequence[str], archs: Sequence[str], everything: bool = False
) -> list[tuple[Target, str]]:
    """Every target on every arch; with no arch, on those that its recipe lists.

    A target that was named must have each arch. One that `everything` brought in is left out where it does not.
    """
    if not targets and not everything:
        raise InputError(
            "there is nothing to build",
            "Name a stack, a recipe or a project folder, or pass --all.",
        )
    wanted = list(dict.fromkeys(map(load_policy().arch, archs)))
    pairs = []
    for name in dict.fromkeys([*targets, *(builtin_recipes() if everything else ())]):
        target = load_target(name)
        if not wanted and not target.archs:
            raise InputError(f"{target.label} lists no arch", "Pass --arch, such as --arch gfx942.")
        pairs += [
            (target, arch)
            for arch in wanted or target.archs
            if name in targets or arch in target.archs
        ]
    if not pairs:
        raise InputError(
            f"no built-in stack has {', '.join(wanted)}", "`rocmimg list` shows their archs."
        )
    return pairs


def _current_base_digest(job: Job) -> str | None:
    """What the base's name stands for in its registry. None leaves it to the image that the engine has or pulls."""
    from rocmimg.registry.client import Client

    base = Reference.parse(job.order.base_name)
    if base.is_local:
        return None
    if pinned := job.locks.base_digest or base.digest:
        return pinned
    if (
        job.engine.inspect(job.order.base_name)
        and obtain(job.engine, job.order.base_name, job.progress).is_only_here
    ):
        return None
    try:
        return Client(base.registry, job.progress).digest(base)
    except ServiceError as error:  # the engine may have a mirror or a proxy that we lack
        job.progress.warn(
            f"cannot look up {base}, so {job.engine.name}'s copy of it is used: {error}"
        )
        return None


def _may_be_skipped(job: Job) -> bool:
    options = job.options
    if options.tags or not options.registry:  # a --tag needs an image to go on
        return False
    return (options.push or options.skip_published) and job.locks.is_repeatable


def _published_tags(job: Job) -> list[str]:
    """The tags under which the registry has this job's very inputs. A base with a known digest is not pulled."""
    from rocmimg.publish.publishing import move_tag, published_digest

    options = job.options
    assert options.registry
    base = options.base_digest
    if base is None:
        here = obtain(job.engine, job.order.base_name, job.progress, job.locks.base_digest)
        base = here.digest or here.image.id
    inputs = identity.inputs_before_planning(job.locks, base, job.said_once)
    immutable, moving = published_names(options.registry, job.recipe.name, job.arch, inputs)
    published = published_digest(immutable, job.progress, pushing=options.push)
    if not published:
        return []
    if not options.push or options.no_moving_tag:
        return [str(immutable)]
    move_tag(moving, immutable, published, job.progress)
    return [str(immutable), str(moving)]


def build_one(target: Target, arch: str, options: Options, progress: Progress) -> Outcome:
    outcome, start = Outcome(target.name, arch), time.monotonic()
    try:
        job = Job(target, arch, options, progress)
        published = []
        if _may_be_skipped(job):
            # Should it come to a build, it is on the base that was hashed, whatever this machine has under that tag.
            job = Job(
                target, arch, replace(options, base_digest=_current_base_digest(job)), progress
            )
            published = _published_tags(job)
        if published:
            outcome.status, outcome.tags = SKIPPED, published
        else:
            if options.push and options.registry:
                from rocmimg.publish.publishing import warn_of_large_base

                warn_of_large_base(
                    Reference.parse(job.order.base_name),
                    options.registry.partition("/")[0],
                    progress,
                )
            for warning in job.resolve().plan.warnings:
                progress.warn(warning)
            outcome.log = log_path(job.order)
            built = job.build()
            outcome.id, outcome.tags, outcome.report = built.id, built.tags, built.report
            if options.push:
                from rocmimg.publish.publishing import push

                outcome.tags = push(
                    job.engine,
                    built.id,
                    options.registry,
                    progress,
                    options.remote_tags,
                    not options.no_moving_tag,
                )
            outcome.status = PUSHED if options.push else BUILT
    except Exception as error:  # whatever it is, the other images still get their turn
        outcome.error = as_reportable(error)
        outcome.report = error.report if isinstance(error, CheckFailedError) else outcome.report
    outcome.seconds = time.monotonic() - start
    return outcome


def build_all(
    pairs: Sequence[tuple[Target, str]],
    options: Options,
    progress_for: Callable[[str], Progress],
    jobs: int = 1,
) -> list[Outcome]:
    if len(pairs) > 1 and (options.tags or options.lock):
        raise InputError(
            "--tag and --lock name one image's, but several are being built",
            "Use --registry, or build one.",
        )
    options = options.with_registry()
    if jobs == 1 or len(pairs) == 1:
        return [
            build_one(target, arch, options, progress_for(f"{target.name}/{arch}"))
            for target, arch in pairs
        ]
    with process.thread_pool(jobs) as pool:
        futures = [
            pool.submit(build_one, target, arch, options, progress_for(f"{target.name}/{arch}"))
            for target, arch in pairs
        ]
        return [future.result() for future in futures]
