"""What each of the Dockerfile's stages of checks does, and what it hands to the next."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ..sbom import bill_of_materials
from ..shared.catalogue import CHECKS, REACHED_IMPORTS, Phase
from ..shared.check_model import Expected, Result
from ..shared.protocol import EARLIER, FINDINGS, IMAGE_STATE, NAMES, SBOM_FILE, STEP_MARK, TRIED
from . import base, memory, reached, rehearsal
from .imports import FOREIGN_IMPORTS_FILE
from .runner import ReportJson, as_report, catalogue, run_checks

#: What a build says while it runs each stage.
TITLES = {
    "base": "Trying the base's own packages",
    Phase.STACK: "Checking torch, Triton and the other packages",
    "names": "Following the project's imports",
    "reached": "Trying what the project imports",
    Phase.IMAGE: "Checking files, packages and imports",
    Phase.REHEARSAL: "Rehearsing",
}


def run_stage(home: Path, expected: Expected, stage: str, reports: Path) -> ReportJson:
    """Run one stage, and return its report. What goes into the image is left in `reports`."""
    if stage != Phase.REHEARSAL or rehearsal.can_run_here():  # or else a later run rehearses
        print(STEP_MARK + TITLES[stage], flush=True)
    reports.mkdir(parents=True, exist_ok=True)
    expected.reports = str(IMAGE_STATE / "reports")
    if stage == "base":  # it has a row only if the build is sure to fail
        os.environ.update(expected.arch_variables)
        TRIED.mkdir(exist_ok=True)
        return as_report(base.note_what_imports(expected, reports), expected)
    if stage == "names":
        reached.note_names(expected, NAMES)
        return as_report([], expected)
    if stage == "reached":
        expected.for_later = str(FINDINGS)
        ids = [REACHED_IMPORTS]
        if json.loads((NAMES / FOREIGN_IMPORTS_FILE).read_text("utf-8")):
            ids.append("imports")
        run_checks(home, expected, [check for check in CHECKS if check.id in ids])
        memory.note_grounds(FINDINGS)
        return as_report([], expected)

    if stage == Phase.STACK:
        results = _before_the_project(home, expected)
    elif stage == Phase.IMAGE:
        results = _after_the_project(home, expected)
        _write(reports / SBOM_FILE, bill_of_materials())
    else:
        results = run_checks(home, expected, [it for it in CHECKS if it.phase == stage])
    report = as_report(results, expected)
    _write(reports / f"{stage}-checks.json", report)
    return report


def _before_the_project(home: Path, expected: Expected) -> list[Result]:
    """Run the stack's checks, and the slow part of those on which the last stage reports."""
    FINDINGS.mkdir(exist_ok=True)
    expected.for_later = str(FINDINGS)
    memory.note_files(FINDINGS)
    early = [check for check in catalogue(expected) if check.starts_early]
    own = [check for check in CHECKS if check.phase is Phase.STACK]
    results = run_checks(home, expected, early + own)
    memory.note_grounds(FINDINGS)
    return [result for result in results if result.id in {check.id for check in own}]


def _after_the_project(home: Path, expected: Expected) -> list[Result]:
    """Run the image's checks, and those of the stack that the project may have affected."""
    expected.from_earlier = memory.still_holding(EARLIER, expected)
    settled = {*expected.from_earlier, *expected.skip}
    checks = []
    for check in catalogue(expected):
        is_stale = check.phase is Phase.STACK and check.id not in settled
        has_no_stage = check.phase is Phase.REHEARSAL and not expected.rehearsal
        if check.phase is Phase.IMAGE or is_stale or has_no_stage:
            checks.append(check)
    return run_checks(home, expected, checks)


def _write(file: Path, document: object) -> None:
    file.write_text(json.dumps(document, indent=2) + "\n", "utf-8")
