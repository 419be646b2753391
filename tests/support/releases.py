"""Releases today's files, and installs them as a user would, outside the checkout."""

import os
import shutil
import sys
from pathlib import Path

from uv import find_uv_bin

from tests.support.containers import execute
from tests.support.repositories import commit
from tests.support.system import conda_tool

ROOT = Path(__file__).parents[2]
UV = find_uv_bin()


def _release(folder, source):
    """The address of a repository of today's files, or the wheel built from its sdist."""
    repository = folder / "repo"
    compiled = shutil.ignore_patterns("__pycache__")
    for name in ("src", "images", "templates", "constraints"):
        shutil.copytree(ROOT / name, repository / name, ignore=compiled)
    loose = ("pyproject.toml", "README.md", "LICENSE")
    commit(repository, {name: (ROOT / name).read_text() for name in loose})
    if source == "git":
        return f"git+{repository.as_uri()}"
    execute(UV, "build", "--python", sys.executable, "-o", folder, repository)
    return next(folder.glob("*.whl"))


def install(folder, python, installer, source):
    """Install with "uv" or "pip", from a "wheel" or from "git", and return the program."""
    release = _release(folder / "release", source)
    interpreter = conda_tool(f"python={python}") / "bin/python"
    if installer == "uv":
        places = {"UV_TOOL_DIR": str(folder / "tools"), "UV_TOOL_BIN_DIR": str(folder / "bin")}
        execute(UV, "tool", "install", "--python", interpreter, release, env=os.environ | places)
    else:
        execute(UV, "venv", "--allow-existing", "--python", interpreter, folder)
        execute(sys.executable, "-m", "pip", "--python", folder, "install", "--no-compile", release)
    return folder / "bin/rocmimg"


def assert_lists_and_builds(program, project, elsewhere):
    elsewhere.mkdir()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert "skyrl" in execute(program, "list", cwd=elsewhere, env=env).out
    checks = project.build(program=[program], cwd=elsewhere, env=env).checks
    assert checks["imports"]["status"] == "passed"
