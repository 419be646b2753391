"""`rocmimg-check`, which ships in every image. The Dockerfile's check stages run it too."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ..main import STEP_MARK
from ..sbom import bill_of_materials
from ..vocabulary import Status
from .catalogue import IDS
from .model import Expected
from .runner import run_checks, stored_expectations

TITLES = {
    "stack": "Checking torch, Triton and flash-attn",
    "image": "Checking files, packages and imports",
}


def main(home: Path, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "rocmimg-check", description="Check that this image is still sound."
    )
    parser.add_argument("--gpu", action="store_true", help="also run the checks that need a GPU")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--skip-check", action="append", default=[], choices=IDS, metavar="ID")
    for build_only in ("--phase", "--state", "--reports", "--inputs"):
        parser.add_argument(build_only, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)

    stored = stored_expectations(Path(options.state) if options.state else None)
    if not stored:
        parser.error(
            "this environment was neither built nor guarded by rocmimg; use `rocmimg check`"
        )
    expected = Expected(**stored)
    expected.skip += options.skip_check
    phases = [options.phase] if options.phase else ["stack", "image", *["gpu"] * options.gpu]
    if options.reports:
        print(STEP_MARK + TITLES[options.phase], flush=True)
    report = run_checks(home, expected, phases)

    if options.reports:
        documents = {f"{options.phase}-checks.json": report}
        if options.phase == "image":
            documents["sbom.cdx.json"] = bill_of_materials()
        Path(options.reports).mkdir(parents=True, exist_ok=True)
        for name, document in documents.items():
            Path(options.reports, name).write_text(json.dumps(document, indent=2) + "\n", "utf-8")
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        # A failed build leaves no image to read a report from, so the host reads these lines in the log.
        for check in report["checks"]:
            print(f"check {check['id']} [{check['status']}] {' '.join(check['detail'].split())}")
        if report["notice"]:
            print(report["notice"])
    return int(any(check["status"] == Status.FAILED for check in report["checks"]))
