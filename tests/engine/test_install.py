"""Installed as a user would, outside the checkout."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.containers import execute
from tests.support.packages import write_files
from tests.support.repositories import commit
from tests.support.system import conda_tool

ROOT = Path(__file__).parents[2]
UV = find_uv_bin()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A repository of today's files, and the wheel built from its sdist."""
    folder = tmp_path_factory.mktemp("release")
    for name in ("src", "images", "templates", "constraints"):
        shutil.copytree(
            ROOT / name, folder / "repo" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    commit(
        folder / "repo",
        {name: (ROOT / name).read_text() for name in ("pyproject.toml", "README.md", "LICENSE")},
    )
    execute(UV, "build", "--python", sys.executable, "-o", folder, folder / "repo")
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{(folder / 'repo').as_uri()}"}


@pytest.mark.parametrize(
    ("python", "installer", "source"),
    [
        ("3.10", "uv", "wheel"),
        ("3.11", "pip", "git"),
        ("3.12", "uv", "git"),
        ("3.13", "pip", "wheel"),
    ],
)
def test_installs_and_builds_from_another_folder(
    request, released, tmp_path, python, installer, source
):
    interpreter = conda_tool(f"python={python}") / "bin/python"
    if installer == "uv":
        places = {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
        execute(
            UV,
            "tool",
            "install",
            "--python",
            interpreter,
            released[source],
            env=os.environ | places,
        )
    else:
        execute(UV, "venv", "--allow-existing", "--python", interpreter, tmp_path)
        execute(
            sys.executable,
            "-m",
            "pip",
            "--python",
            tmp_path,
            "install",
            "--no-compile",
            released[source],
        )
    program, elsewhere = tmp_path / "bin/rocmimg", write_files(tmp_path / "elsewhere", {})
    project = request.getfixturevalue("app")(recipe={"imports": ["app"]})
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert "skyrl" in execute(program, "list", cwd=elsewhere, env=env).out
    assert (
        project.build(program=[program], cwd=elsewhere, env=env).checks["imports"]["status"]
        == "passed"
    )
