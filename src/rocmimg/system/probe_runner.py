"""Runs the probe in a Python environment."""

from __future__ import annotations

import abc
import functools
import io
import json
import os
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from rocmimg.errors import BuildError, InputError
from rocmimg.system import process, storage
from rocmimg.system.resources import PROBE

ENTRY_POINT = b"""import sys
from pathlib import Path

from rocmimg_probe.main import main

sys.exit(main(Path(__file__).parent))
"""
# The probe arrives on standard input, so it needs no mount and works with a remote engine.
BOOTSTRAP = """
import sys
sys.path[:] = filter(None, sys.path)
if sys.version_info < (3, 10):
    sys.exit("rocmimg needs Python 3.10 or later there, not %d.%d" % sys.version_info[:2])
import runpy, tarfile, tempfile
with tempfile.TemporaryDirectory() as home:
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as tar:
        tar.extraction_filter = lambda member, path: member
        tar.extractall(home)
    runpy.run_path(home, run_name="__main__")
"""
_ANSWER = b'{"answer": '


@functools.cache
def probe_files(*, checks: bool) -> dict[str, bytes]:
    """The probe as a folder that Python can run. Without the checks, changing one rebuilds nothing."""
    paths = sorted(PROBE.rglob("*.py") if checks else PROBE.glob("*.py"))
    return {"__main__.py": ENTRY_POINT} | {
        f"rocmimg_probe/{path.relative_to(PROBE)}": path.read_bytes() for path in paths
    }


class Environment(abc.ABC):
    #: For messages.
    label: str
    #: Set if the environment never changes, so that answers about it can be cached.
    key: str | None = None

    @abc.abstractmethod
    def _run(self, command: str, stdin: IO[bytes], stdout: IO[bytes]) -> process.Completed: ...

    def ask(
        self,
        command: str,
        request: Mapping[str, Any],
        files: Mapping[str, Path] | None = None,
        output: Path | None = None,
    ) -> tuple[Any, str]:
        """The probe's answer and its last diagnostics. `output` receives all that it printed."""
        with storage.scratch() as folder, (output or folder / "output").open("w+b") as stdout:
            with tarfile.open(folder / "probe.tar", "w") as tar:
                for name, data in (
                    probe_files(checks=True) | {"request.json": json.dumps(request).encode()}
                ).items():
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
                for name, path in (files or {}).items():
                    tar.add(path, name, filter=_owned_by_root)
            with (folder / "probe.tar").open("rb") as stdin:
                done = self._run(command, stdin, stdout)
            stdout.seek(0)
            answers = [line for line in stdout if line.startswith(_ANSWER)]
        if done.status or not answers:
            hint = (
                "It needs `sh`, Python 3.10 or later as `python3`, and a writable temporary folder."
            )
            if "PermissionError" in done.stderr:
                hint = "Run this as a user who may write there."
            raise BuildError(f"the probe failed in {self.label}:\n{done.last_words(8)}", hint)
        return json.loads(answers[-1])["answer"], done.last_words(25)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


class LocalEnvironment(Environment):
    def __init__(self, python: str | None = None) -> None:
        """By default the shell's Python, which is not ours when rocmimg is installed as a tool."""
        if python and os.path.isdir(python):
            python = os.path.join(python, "bin", "python")
        found = (
            shutil.which(python) if python else shutil.which("python3") or shutil.which("python")
        )
        if found is None:
            raise InputError(
                f"there is no Python at {python or 'PATH'}",
                "Pass --python with an interpreter's path.",
            )
        self.label = found

    def _run(self, command: str, stdin: IO[bytes], stdout: IO[bytes]) -> process.Completed:
        return process.run([self.label, "-c", BOOTSTRAP, command], stdin=stdin, stdout=stdout)
