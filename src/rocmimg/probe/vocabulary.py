"""The fixed words that the probe and the host both use. Their values are stored in images."""

from __future__ import annotations

from enum import Enum


class Word(str, Enum):
    """An enum that prints, and goes into JSON, as its value. Python 3.10 has no `StrEnum`."""

    def __str__(self) -> str:
        return str(self.value)


class Status(Word):
    """How a check ended."""

    PASSED = "passed"
    FAILED = "failed"
    WARNING = "warning"
    #: It could not run, or was skipped. This never counts as passed.
    NOT_CHECKED = "not-checked"


class InstallKind(Word):
    """How a distribution was installed, which decides how its files are found."""

    WHEEL = "wheel"
    EDITABLE = "editable"
    EGG = "egg"
    #: It has no RECORD file, like those that Debian installs.
    SYSTEM = "system"


class Protection(Word):
    """Why a distribution of the base must not be replaced."""

    FAMILY = "a protected family"
    ROCM_CODE = "holds ROCm code"
    EGG = "installed as an egg"
    EDITABLE = "installed editable"
    KEPT = "kept by the recipe"
