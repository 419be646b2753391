"""Runs checks side by side, each in its own process, and gathers the report."""

from __future__ import annotations

import dataclasses
import gc
import importlib
import json
import sys
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..cpus import usable_cpus
from ..seal import GUARD_STATE, IMAGE_STATE
from ..vocabulary import Status
from .catalogue import CHECKS, HIP_RUNTIME, Check
from .model import FORMAT, Expected, Result
from .process import run_python, write_answer

EXPECTED = "expected.json"
MOST_AT_ONCE = 8  # each may hold a copy of torch


def stored_expectations(folder: Path | None = None) -> dict[str, Any]:
    """What `rocmimg guard` or the build left for this environment; empty if neither did."""
    for candidate in [folder] if folder else [GUARD_STATE, IMAGE_STATE]:
        if (candidate / EXPECTED).exists():
            stored: dict[str, Any] = json.loads((candidate / EXPECTED).read_text("utf-8"))
            if stored.pop("prefix") != sys.prefix and not folder:
                continue
            if stored["format"] > FORMAT:
                raise SystemExit(
                    f"{candidate / EXPECTED} has format {stored['format']}; upgrade rocmimg to read it"
                )
            return stored | {"fingerprints": sorted(map(str, candidate.glob("*.jsonl.gz")))}
    return {}


def verify(home: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Check for the host, whose knowledge of the base, if any, goes before the image's own."""
    stored, given = stored_expectations(), request["expected"]
    merged = stored | given
    for key in ("skip", "imports"):
        merged[key] = list(dict.fromkeys([*stored.get(key, []), *given.get(key, [])]))
    if "base" in given:
        base_files = list(map(str, home.glob("*.jsonl.gz")))
        later = [
            path
            for path in stored.get("fingerprints", [])
            if Path(path).name != Path(base_files[0]).name
        ]
        merged["fingerprints"] = base_files + later
        if locked := stored.get("locked"):
            # What the recipe removed, and the project itself, are no longer the base's.
            kept = [name for name in given["protected"] if locked.get(name)]
            merged["protected"] = sorted({*stored["protected"], *kept})
    merged["arch"] = merged.get("arch") or request["fallback_arch"]
    return run_checks(home, Expected(**merged), request["phases"])


def run_checks(home: Path, expected: Expected, phases: Collection[str]) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w", suffix=".json", encoding="utf-8") as file:
        json.dump(dataclasses.asdict(expected), file)
        file.flush()

        def run(check: Check) -> list[Result]:
            if check.id in expected.skip:
                skipped = [check.id, HIP_RUNTIME] if check.id == "imports" else [check.id]
                return [
                    Result(Status.NOT_CHECKED, f"skipped by --skip-check {check.id}", name)
                    for name in skipped
                ]
            outcome = run_python([str(home), "check-one", check.function, file.name], check.seconds)
            if outcome.answer is None:
                last_words = " | ".join(outcome.output[-3:])
                return [
                    Result(
                        Status.FAILED,
                        f"the check did not finish ({outcome.trouble}): {last_words}",
                        check.id,
                    )
                ]
            return [
                Result(status, detail, name or check.id) for status, detail, name in outcome.answer
            ]

        selected = [check for check in CHECKS if check.phase in phases]
        with ThreadPoolExecutor(min(usable_cpus(), MOST_AT_ONCE)) as pool:
            batches = pool.map(run, [check for check in selected if check.phase != "gpu"])
            results = [result for batch in batches for result in batch]
        no_gpu = False
        for check in [check for check in selected if check.phase == "gpu"]:
            results += (
                [Result(Status.NOT_CHECKED, "gpu-devices failed", check.id)]
                if no_gpu
                else run(check)
            )
            no_gpu = no_gpu or (
                check.id == "gpu-devices"
                and results[-1].status not in (Status.PASSED, Status.NOT_CHECKED)
            )
    if "image" in phases and "gpu" not in phases and expected.gpu_imports:
        detail = (
            f"{', '.join(expected.gpu_imports)} need a GPU; run `rocmimg-check --gpu` on the node"
        )
        results.append(Result(Status.NOT_CHECKED, detail, "gpu-imports"))
    checks = [
        {"id": result.id, "status": result.status, "detail": result.detail} for result in results
    ]
    return {"format": FORMAT, "arch": expected.arch, "notice": expected.notice, "checks": checks}


def run_one(function: str, expected_file: str, answer_file: str) -> int:
    gc.set_threshold(100_000)  # importing torch makes many objects and almost no garbage
    module, _, name = function.partition(".")
    check = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    results = check(Expected(**json.loads(Path(expected_file).read_text("utf-8"))))
    write_answer(answer_file, [results] if isinstance(results, Result) else results)
    return 0
