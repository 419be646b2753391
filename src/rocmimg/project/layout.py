"""What the names of a project's files and folders say about it."""

from __future__ import annotations

import re
from pathlib import Path

from rocmimg.project.manifest import Manifest
from rocmimg.system.textfiles import read_text

#: Top-level names that setuptools does not take for a project's own code.
NOT_OWN_CODE = frozenset(
    "benchmark benchmarks bin build ci conftest debian dist doc docs documentation env example "
    "examples exercise exercises fabfile htmlcov manage news newsfragments noxfile python scripts "
    "setup tasks test tests tools unit_test unit_tests util utils venv".split()
)
_FOR_DEVELOPERS = re.compile(
    r"(?<![a-z])(dev|develop|tests?|testing|docs?|lint|style|ci|debug)(?![a-z])"
)


def is_application(manifest: Manifest) -> bool:
    """Say whether a project is to be run from its folder, and not installed.

    uv installs no project that has no [build-system]. pip hands one to setuptools, which refuses
    it if it finds several packages side by side. So such a project is installed only if it can be.
    """
    pyproject = manifest.pyproject
    folder = manifest.folder
    if "build-system" in pyproject.contents or "project" not in pyproject.contents:
        return False
    if pyproject.table("tool", "uv").get("package") is not None or pyproject.table(
        "tool", "setuptools"
    ):
        return False
    if any((folder / name).exists() for name in ("setup.py", "setup.cfg", "src")):
        return False
    own = [path for path in folder.iterdir() if _may_be_own_code(path)]
    packages = [path for path in own if path.is_dir()]
    return len(packages or own) > 1


def _may_be_own_code(path: Path) -> bool:
    name = path.name if path.is_dir() else path.stem
    if not name.isidentifier() or name.startswith("_") or name.lower() in NOT_OWN_CODE:
        return False
    return path.is_dir() or path.suffix == ".py"


def requirements_files(folder: Path) -> list[str]:
    """Return the requirements files that may list what a project needs to run."""
    names = []
    for path in sorted([*folder.glob("*requirements*.txt"), *folder.glob("requirements/*.txt")]):
        if path.is_symlink() or not path.is_file() or _FOR_DEVELOPERS.search(path.stem.lower()):
            continue
        if re.search(r"(?m)^\s*[^#\s]", read_text(path)):
            names.append(str(path.relative_to(folder)))
    return names
