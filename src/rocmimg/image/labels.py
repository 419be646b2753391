"""The labels on our images."""

from __future__ import annotations

from collections.abc import Mapping

from rocmimg.errors import InputError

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
#: Any base may carry this text. Images inherit it, and every report repeats it.
NOTICE = "io.rocmimg.notice"


def refuse_failed_build(found: Mapping[str, str]) -> None:
    """Refuse an image with these labels if `--keep-failed` made it, whatever its name is now."""
    if stage := found.get(FAILED_STAGE):
        message = f"this image was kept from a build that failed at {stage}, and is not checked"
        raise InputError(
            message, "Open it with the command that the build printed, or build again."
        )
