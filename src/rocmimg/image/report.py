"""The results of the checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rocmimg.errors import BuildError
from rocmimg.probe.checks.model import FAILED, FORMAT, NOT_CHECKED
from rocmimg.system.formats import refuse_newer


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
            CheckResult(entry["id"], entry["status"], entry["detail"])
            for part in parts
            for entry in part["checks"]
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
        details = "".join(
            f"\n  {check.id}: {check.detail}" for check in report.checks if check.status == FAILED
        )
        super().__init__(f"{len(report.failed)} check(s) failed:{details}", hint)
        self.report = report
