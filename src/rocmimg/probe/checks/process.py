"""Runs a piece of a check in a process of its own, since GPU libraries abort and hang."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    #: The JSON that the process wrote, or None if it did not end well.
    answer: Any
    #: How it ended, if badly.
    trouble: str
    output: list[str]


def run_python(arguments: list[str], seconds: float) -> Outcome:
    """The process gets the path for its answer as a last argument, since libraries print what they like."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        answer = Path(scratch, "answer.json")
        # A cached kernel would prove nothing about this image.
        env = os.environ | {
            "TRITON_CACHE_DIR": f"{scratch}/triton",
            "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor",
        }
        command = [sys.executable, *arguments, str(answer)]
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            trouble = (
                f"killed by {signal.Signals(-status).name}"
                if status < 0
                else f"exit status {status}"
            )
        except subprocess.TimeoutExpired:
            status, trouble = 1, f"no answer within {seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(max(0, log.tell() - 20_000))
        output = [
            line for line in log.read().decode("utf-8", "replace").splitlines() if line.strip()
        ]
        if status == 0 and answer.exists():
            return Outcome(json.loads(answer.read_text("utf-8")), "", output)
        return Outcome(None, trouble, output)


def write_answer(path: str, answer: Any) -> None:
    Path(path).write_text(json.dumps(answer), "utf-8")
    # Tearing torch down takes longer than most checks do.
    sys.stdout.flush()
    os._exit(0)
