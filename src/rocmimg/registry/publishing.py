"""Pushes images that have earned it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocmimg import labels, storage
from rocmimg.build.base import Base
from rocmimg.engine import BuildRequest, Engine, Image
from rocmimg.errors import BuildError, InputError
from rocmimg.names import published_names
from rocmimg.probe.checks.model import PASSED
from rocmimg.progress import Progress
from rocmimg.reference import Reference
from rocmimg.registry.client import Client
from rocmimg.registry.pulling import gigabytes
from rocmimg.report import CheckFailedError, Report, is_own_build, read_image_report
from rocmimg.resources import CONSTRAINTS
from rocmimg.textfiles import read_toml
from rocmimg.verify import verify_image

MUST_PASS = ("torch-hip", "protected-files", "triton-compile")


def require_publishable(report: Report) -> None:
    if report.failed:
        raise CheckFailedError(report, "Nothing was pushed.")
    if unproven := [check for check in MUST_PASS if check not in report.with_status(PASSED)]:
        raise BuildError(
            f"refusing to push an image that has not passed {', '.join(unproven)}",
            "Build it again without skipping these.",
        )


def warn_of_large_layers(engine: Engine, image: Image, registry: str, progress: Progress) -> None:
    limit = read_toml(CONSTRAINTS / "registries.toml")["layer-limit"].get(registry)
    for size in engine.layer_sizes(image.id) if limit else ():
        if size > limit * 1e9:
            progress.warn(
                f"a layer is {gigabytes(size)} before compression, and {registry} refuses any over {limit} GB after it"
            )


def push(engine: Engine, name: str, registry: str | None, progress: Progress, tags: Sequence[str] = ()) -> list[str]:
    """Push to the registry's immutable and moving tags, and to `tags`. Returns what is now published."""
    image = engine.require(name)
    if labels.INPUTS not in image.labels:
        raise InputError(f"rocmimg did not build {name}", "Use `rocmimg verify`, and the engine's own push.")
    if is_own_build(image.id):
        report, inputs = read_image_report(engine, image.id), image.labels[labels.INPUTS]
    else:
        # It may be built on top of one of ours, whose report and hash it would inherit without deserving them.
        report, inputs = verify_image(engine, name, progress=progress), image.id
    require_publishable(report)
    image = _labelled(
        engine, image, {labels.NOT_CHECKED: ",".join(report.not_checked), labels.INPUTS: inputs}, progress
    )

    def send(reference: Reference) -> None:
        warn_of_large_layers(engine, image, reference.registry, progress)
        engine.tag(image.id, str(reference))
        engine.transfer("push", reference, progress)

    for tag in tags:
        send(Reference.parse(tag))
    if not registry:
        return list(tags)
    immutable, moving = published_names(registry, image.labels[labels.NAME], image.labels[labels.ARCH], inputs)
    if not reuse_published(immutable, moving, progress):
        send(immutable)
        send(moving)
    return [*tags, str(immutable), str(moving)]


def reuse_published(immutable: Reference, moving: Reference | None, progress: Progress) -> bool:
    """Whether the registry already has these inputs. If so they are never overwritten, and `moving` follows them."""
    client = Client(immutable.registry, progress)
    digest = client.digest(immutable)
    if digest and moving:
        client.point(moving, digest)
    return bool(digest)


def _labelled(engine: Engine, image: Image, wanted: dict[str, str], progress: Progress) -> Image:
    if all(image.labels.get(name) == value for name, value in wanted.items()):
        return image
    base = Base(image.id, image, None)
    with base.pinned_for_build(engine), storage.scratch() as folder:
        (folder / "Dockerfile").write_text(f"FROM {base.pinned}\n")
        return replace(image, id=engine.build(BuildRequest(folder, labels=wanted), progress.output))
