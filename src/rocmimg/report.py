"""The results of the checks."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rocmimg import storage
from rocmimg.engine import Engine
from rocmimg.errors import BuildError, InputError
from rocmimg.inventory import refuse_newer
from rocmimg.probe.checks.model import FAILED, FORMAT, NOT_CHECKED
from rocmimg.probe.seal import IMAGE_STATE


@dataclass(frozen=True)
class CheckResult:
    id: str
    status: str
    detail: str


@dataclass(frozen=True)
class Report:
    checks: Sequence[CheckResult]
    arch: str | None = None
    #: What the base's label asks every report to repeat.
    notice: str | None = None

    @classmethod
    def from_json(cls, *parts: Mapping[str, Any]) -> Report:
        for part in parts:
            refuse_newer(part.get("format"), FORMAT, "the check report")
        checks = [
            CheckResult(entry["id"], entry["status"], entry["detail"]) for part in parts for entry in part["checks"]
        ]
        return cls(checks, parts[0].get("arch"), parts[0].get("notice"))

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def with_status(self, status: str) -> list[str]:
        return [check.id for check in self.checks if check.status == status]

    @property
    def failed(self) -> list[str]:
        return self.with_status(FAILED)

    @property
    def not_checked(self) -> list[str]:
        return sorted(self.with_status(NOT_CHECKED))


class CheckFailedError(BuildError):
    def __init__(self, report: Report, hint: str = "") -> None:
        details = "".join(f"\n  {check.id}: {check.detail}" for check in report.checks if check.status == FAILED)
        super().__init__(f"{len(report.failed)} check(s) failed:{details}", hint)
        self.report = report


def read_image_report(engine: Engine, image_id: str) -> Report:
    """What the checks said when the image was built."""

    def read() -> list[Any]:
        files = engine.read_folder(image_id, f"{IMAGE_STATE}/reports")
        try:
            return [json.loads(files[f"{phase}-checks.json"]) for phase in ("stack", "image")]
        except (KeyError, ValueError) as error:
            raise InputError("the image holds no check report", "Build it with `rocmimg build`.") from error

    return Report.from_json(*storage.cached_json("reports", image_id, read))


def note_own_build(image_id: str) -> None:
    (storage.cache_dir("built") / image_id).touch()


def is_own_build(image_id: str) -> bool:
    """Whether this very image came out of our checks, rather than being built on top of one that did."""
    return (storage.cache_dir("built") / image_id).exists()
