"""Check reports for CI systems."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from rocmimg.image.report import Report
from rocmimg.probe.vocabulary import Status
from rocmimg.system import storage


def _text(value: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "?", value)


def junit(reports: Mapping[str, Report]) -> str:
    """One suite for each image. A check that did not run is skipped, never passed."""
    suites = ElementTree.Element("testsuites")
    for title, report in reports.items():
        counts = {
            "tests": len(report.checks),
            "failures": len(report.failed),
            "skipped": len(report.not_checked),
        }
        suite = ElementTree.SubElement(
            suites, "testsuite", {"name": _text(title)} | {key: str(n) for key, n in counts.items()}
        )
        for check in report.checks:
            case = ElementTree.SubElement(suite, "testcase", name=check.id, classname=_text(title))
            if tag := {Status.FAILED: "failure", Status.NOT_CHECKED: "skipped"}.get(check.status):
                ElementTree.SubElement(case, tag, message=_text(check.detail))
            else:
                ElementTree.SubElement(case, "system-out").text = _text(
                    f"{check.status}: {check.detail}"
                )
        if report.notice:
            ElementTree.SubElement(suite, "system-out").text = _text(report.notice)
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, "unicode", xml_declaration=True) + "\n"


def markdown(reports: Mapping[str, Report]) -> str:
    def cell(value: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(_text(value).split()))

    lines = []
    for title, report in reports.items():
        lines += [f"### {cell(title)}", "", "| Check | Status | Detail |", "|---|---|---|"]
        for check in report.checks:
            status = f"**{check.status}**" if check.status == Status.FAILED else check.status
            lines.append(f"| {check.id} | {status} | {cell(check.detail)} |")
        lines += ["", cell(report.notice), ""] if report.notice else [""]
    return "\n".join(lines) + "\n"


def write_report_files(
    reports: Mapping[str, Report], junit_file: Path | None, summary: Path | None
) -> None:
    if junit_file:
        storage.write_text(junit_file, junit(reports))
    if summary:
        storage.append_text(summary, markdown(reports))
