"""Calls a project's build backend without isolation, so that it builds against the image's own torch."""

from __future__ import annotations

import os
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

# A fresh interpreter: backends change directory, patch distutils and import from the project.
CALL_HOOK = """
import functools, importlib, sys
hook, output, backend, *backend_path = sys.argv[1:]
sys.path[:1] = backend_path
module, _, attribute = backend.partition(":")
backend = functools.reduce(getattr, filter(None, attribute.split(".")), importlib.import_module(module))
if hook == "prepare_metadata_for_build_wheel" and not hasattr(backend, hook):
    hook = "build_wheel"
getattr(backend, hook)(output)
"""


def call_hook(
    hook: str,
    project: Path,
    output: Path,
    system: Mapping[str, Any],
    tools: Path,
    env: Mapping[str, str],
) -> None:
    """`tools` holds the locked build requirements, which never enter the image."""
    output.mkdir(parents=True, exist_ok=True)
    env = dict(env)
    for variable, folder in (("PYTHONPATH", tools), ("PATH", tools / "bin")):
        env[variable] = os.pathsep.join(filter(None, (str(folder), env.get(variable))))
    backend_path = [str(project / entry) for entry in system["backend_path"]]
    command = [sys.executable, "-c", CALL_HOOK, hook, str(output), system["backend"], *backend_path]
    subprocess.run(command, cwd=project, env=env, check=True, stdout=sys.stderr)


def built_metadata(output: Path) -> str:
    """The METADATA that a hook left in `output`, loose or in a wheel."""
    for loose in output.glob("*.dist-info/METADATA"):
        return loose.read_text("utf-8")
    return wheel_metadata(next(output.glob("*.whl")))


def wheel_metadata(wheel: Path | IO[bytes]) -> str:
    with zipfile.ZipFile(wheel) as archive:
        name = next(
            name
            for name in archive.namelist()
            if name.count("/") == 1 and name.endswith(".dist-info/METADATA")
        )
        return archive.read(name).decode("utf-8", "replace")
