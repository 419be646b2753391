from xml.etree import ElementTree

import pytest

from rocmimg.errors import InputError
from rocmimg.image.report import CheckResult, Report
from rocmimg.image.report_formats import junit, markdown
from rocmimg.probe.checks.process import run_python

AWKWARD = 'a | b <img src="x"> & `c`\n\x1b[2J'
STATUSES = ("passed", "failed", "warning", "not-checked")
REPORT = Report([CheckResult(status, status, AWKWARD) for status in STATUSES], notice="A stand-in")


def test_junit_never_passes_what_did_not_run():
    (suite,) = ElementTree.fromstring(junit({"<image>": REPORT}))
    assert suite.attrib == {"name": "<image>", "tests": "4", "failures": "1", "skipped": "1"}
    assert [case[0].tag for case in suite.iter("testcase")] == [
        "system-out",
        "failure",
        "system-out",
        "skipped",
    ]
    assert suite.find("testcase/failure").get("message") == AWKWARD.replace("\x1b", "?")


def test_markdown_keeps_text_in_its_cell():
    text = markdown({"image": REPORT})
    assert r'| failed | **failed** | a \| b \<img src="x"\> \& \`c\` ?\[2J |' in text.splitlines()
    assert "A stand-in" in text


def test_process_that_hangs_aborts_or_exits_early_gives_no_answer():
    assert (
        run_python(["-c", "import time; time.sleep(600)"], 0.2).trouble == "timed out after 0.2 s"
    )
    assert run_python(["-c", "import os; os.abort()"], 60).trouble == "killed by SIGABRT"
    assert run_python(["-c", "raise SystemExit(0)"], 60).answer is None


def test_report_with_an_unknown_status_is_refused_by_its_key():
    stored = REPORT.to_json()
    stored["checks"][1]["status"] = "fine"
    with pytest.raises(InputError, match=r"the check report is damaged at checks\.1\.status"):
        Report.from_json(stored)


def test_keys_that_a_later_release_adds_to_a_report_are_ignored():
    stored = REPORT.to_json() | {"seconds": 3}
    stored["checks"][0]["seconds"] = 1
    assert Report.from_json(stored) == REPORT
