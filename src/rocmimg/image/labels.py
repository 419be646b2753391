"""The labels on our images."""

from __future__ import annotations

from collections.abc import Mapping

from rocmimg.errors import InputError, RefusedError

#: The value of the `FORMAT` label.
FORMAT_VERSION = 1

FORMAT = "io.rocmimg.format"
NAME = "io.rocmimg.name"
ARCH = "io.rocmimg.arch"
#: The hash behind the immutable tag.
INPUTS = "io.rocmimg.inputs"
#: JSON: the versions of the protected packages.
VERSIONS = "io.rocmimg.versions"
#: JSON: the recipe's [run] and [smoke] tables.
LAUNCH = "io.rocmimg.launch"
#: JSON: the versions of Ray and of the packages of its dashboard, as far as the image has them.
RAY = "io.rocmimg.ray"
#: Ids of the checks that did not run, separated by commas.
NOT_CHECKED = "io.rocmimg.not-checked"
#: "true" if the source was a working folder that differed from its commit, or else "false".
DIRTY = "io.rocmimg.dirty"
#: Set on what `--keep-failed` keeps, to the stage that failed. Such an image was never checked.
FAILED_STAGE = "io.rocmimg.failed-stage"
SKIPPED = "io.rocmimg.skipped"
#: The only arch whose GPU code a slimmed image has. Images that are built on it inherit this.
SLIM = "io.rocmimg.slim"
#: The `Image.content` of the image that was slimmed.
SLIM_OF = "io.rocmimg.slim-of"
#: Any base may carry this text. Images inherit it, and every report repeats it.
NOTICE = "io.rocmimg.notice"


def arch_of(found: Mapping[str, str]) -> str | None:
    """Return the arch that an image with these labels was built or slimmed for, if any."""
    return found.get(SLIM) or found.get(ARCH)


def refuse_other_slim_arch(found: Mapping[str, str], arch: str, name: str) -> None:
    """Refuse an image with these labels if it was slimmed for another arch."""
    if found.get(SLIM, arch) != arch:
        message = f"{name} was slimmed for {found[SLIM]}, and has lost its code for {arch}"
        raise RefusedError(message, f"Use the full image, or one that is slimmed for {arch}.")


def refuse_failed_build(found: Mapping[str, str]) -> None:
    """Refuse an image with these labels if `--keep-failed` made it, whatever its name is now."""
    if stage := found.get(FAILED_STAGE):
        message = f"this image was kept from a build that failed at {stage}, and is not checked"
        raise InputError(
            message, "Open it with the command that the build printed, or build again."
        )
