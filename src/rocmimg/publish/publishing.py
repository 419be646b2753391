"""Pushes images that have earned it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rocmimg.engine import BuildRequest, Engine
from rocmimg.errors import BuildError, InputError, ServiceError
from rocmimg.image import labels
from rocmimg.image.base import Base
from rocmimg.image.model import Image
from rocmimg.image.names import published_names
from rocmimg.image.reference import Reference
from rocmimg.image.report import CheckFailedError, Report
from rocmimg.inspection.base import pinned_for_build
from rocmimg.inspection.reports import is_own_build, read_image_report
from rocmimg.probe.vocabulary import Status
from rocmimg.progress import Progress
from rocmimg.registry.client import Client
from rocmimg.registry.pulling import gigabytes
from rocmimg.registry.transport import AccessError
from rocmimg.system import storage
from rocmimg.system.resources import CONSTRAINTS
from rocmimg.system.textfiles import read_toml
from rocmimg.verify import verify_image

MUST_PASS = ("torch-hip", "protected-files", "triton-compile")


def require_publishable(report: Report) -> None:
    if report.failed:
        raise CheckFailedError(report, "Nothing was pushed.")
    if unproven := [check for check in MUST_PASS if check not in report.with_status(Status.PASSED)]:
        raise BuildError(
            f"refusing to push an image that has not passed {', '.join(unproven)}",
            "Build it again without skipping these.",
        )


def _layer_limit(registry: str) -> float | None:
    """The largest compressed layer that the registry takes, in bytes."""
    limit = read_toml(CONSTRAINTS / "registries.toml")["layer-limit"].get(registry)
    return limit * 1e9 if limit else None


def warn_of_large_layers(engine: Engine, image: Image, registry: str, progress: Progress) -> None:
    if limit := _layer_limit(registry):
        refusal = f"{registry} refuses any over {limit / 1e9:g} GB after it"
        for size in engine.layer_sizes(image.id):
            if size > limit:
                progress.warn(f"a layer is {gigabytes(size)} before compression, and {refusal}")


def warn_of_large_base(base: Reference, registry: str, progress: Progress) -> None:
    """Say before a long build that its base has a layer which the registry will not take."""
    limit = _layer_limit(registry)
    if not limit or base.is_local or base.registry == registry:
        return
    try:
        image = Client(base.registry, progress).image(base)
    except ServiceError as error:
        progress.warn(f"cannot tell whether the layers of {base} fit into {registry}: {error}")
        return
    if image and (largest := max(image.layer_sizes, default=0)) > limit:
        refusal = f"{registry} refuses any over {limit / 1e9:g} GB, so the push will fail"
        progress.warn(
            f"{base} has a layer of {gigabytes(largest)}, and {refusal}. Choose another registry."
        )


def push(
    engine: Engine,
    name: str,
    registry: str | None,
    progress: Progress,
    tags: Sequence[str] = (),
    moving_tag: bool = True,
) -> list[str]:
    """Push to the registry's immutable and moving tags, and to `tags`. Returns what is now published."""
    image = engine.require(name)
    if labels.INPUTS not in image.labels:
        raise InputError(
            f"rocmimg did not build {name}", "Use `rocmimg verify`, and the engine's own push."
        )
    if is_own_build(image.id):
        report, inputs = read_image_report(engine, image.id), image.labels[labels.INPUTS]
    else:
        # It may be built on top of one of ours, whose report and hash it would inherit without deserving them.
        report, inputs = verify_image(engine, name, progress=progress), image.id
    require_publishable(report)
    image = _labelled(
        engine,
        image,
        {labels.NOT_CHECKED: ",".join(report.not_checked), labels.INPUTS: inputs},
        progress,
    )

    def send(reference: Reference) -> None:
        warn_of_large_layers(engine, image, reference.registry, progress)
        engine.tag(image.id, str(reference))
        engine.transfer("push", reference, progress)

    for tag in tags:
        send(Reference.parse(tag))
    if not registry:
        return list(tags)
    immutable, moving = published_names(
        registry, image.labels[labels.NAME], image.labels[labels.ARCH], inputs
    )
    digest = published_digest(immutable, progress, pushing=True)
    if not digest:
        send(immutable)
    if not moving_tag:
        return [*tags, str(immutable)]
    if digest:
        move_tag(moving, immutable, digest, progress)
    else:
        with _explaining_a_fixed_tag(moving, immutable):
            send(moving)
    return [*tags, str(immutable), str(moving)]


def published_digest(immutable: Reference, progress: Progress, *, pushing: bool) -> str | None:
    """What the registry has under an immutable tag, which is then never overwritten. None if it has nothing.

    Quay, Docker Hub and Artifactory refuse a question about what does not exist yet, rather than answer 404.
    """
    client = Client(immutable.registry, progress, pushing)
    try:
        return client.digest(immutable)
    except AccessError as error:
        if pushing:
            client.require_push_access(
                immutable
            )  # a bad login should fail now, and not after the build
        else:
            progress.warn(f"{immutable} counts as not published: {error}")
        return None


def move_tag(moving: Reference, immutable: Reference, digest: str, progress: Progress) -> None:
    """Make the moving tag follow an image that is already published."""
    with _explaining_a_fixed_tag(moving, immutable):
        Client(moving.registry, progress, pushing=True).point(moving, digest)


@contextlib.contextmanager
def _explaining_a_fixed_tag(moving: Reference, immutable: Reference) -> Iterator[None]:
    """Registries word this refusal in many ways, so any failure of the moving tag alone gets the advice."""
    try:
        yield
    except ServiceError as error:
        hint = "If the repository's tags are immutable, pass --no-moving-tag. Otherwise try again."
        raise ServiceError(
            f"{immutable} is published, but {moving} could not be moved to it: {error}", hint
        ) from error


def _labelled(engine: Engine, image: Image, wanted: dict[str, str], progress: Progress) -> Image:
    if all(image.labels.get(name) == value for name, value in wanted.items()):
        return image
    base = Base(image.id, image, None)
    with pinned_for_build(base, engine), storage.scratch() as folder:
        (folder / "Dockerfile").write_text(f"FROM {base.pinned}\n")
        return replace(image, id=engine.build(BuildRequest(folder, labels=wanted), progress.output))
