"""The probe's entry point. The host puts a request.json beside it and reads the last line of standard output."""

from __future__ import annotations

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

#: These start the lines that say what is being done and why it failed, for the host to find in a build log.
STEP_MARK = "rocmimg-step: "
ERROR_MARK = "rocmimg-error: "


def main(home: Path) -> int:
    command, *arguments = sys.argv[1:]
    if command == "step":
        from .steps import StepError, run_step

        spec = json.loads(Path(arguments[0], "step.json").read_text("utf-8"))
        print(STEP_MARK + spec["title"], flush=True)
        try:
            run_step(Path(arguments[0]), spec)
        except StepError as error:
            print(f"{ERROR_MARK}{error}", file=sys.stderr)
            return 1
        return 0
    if command in ("check", "check-one"):
        from .checks import command_line, runner

        return (
            command_line.main(home, arguments) if command == "check" else runner.run_one(*arguments)
        )
    request = json.loads((home / "request.json").read_text("utf-8"))
    print("\n" + json.dumps({"answer": answer(command, request, home)}))
    return 0


def answer(command: str, request: dict[str, Any], home: Path) -> Any:
    from . import backend, inventory, seal

    if command == "inventory":
        output = io.TextIOWrapper(open(sys.stdout.fileno(), "wb", closefd=False), "utf-8")  # noqa: SIM115
        with output:
            return inventory.take_inventory(
                request["rules"], output if request["fingerprints"] else None
            )
    if command == "metadata":
        with tempfile.TemporaryDirectory() as folder:
            project, env = home / "source" / request["subdirectory"], os.environ | request["env"]
            hook = "prepare_metadata_for_build_wheel"
            try:
                backend.call_hook(
                    hook, project, Path(folder), request["system"], home / "tools", env
                )
            except subprocess.CalledProcessError:
                return None  # the backend has said why on standard error
            return backend.built_metadata(Path(folder))
    if command == "verify":
        from .checks import runner

        return runner.verify(home, request)
    if command == "guard":
        seal.apply_guard(request["files"])
        for file in home.glob("*.jsonl.gz"):
            shutil.copyfile(file, seal.GUARD_STATE / file.name)
        return None
    if command == "is-guarded":
        return seal.UNDO.exists()
    if command == "unguard":
        return seal.undo_guard()
    raise SystemExit(f"unknown command {command}")
