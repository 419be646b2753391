"""Finds the files where pip and uv take their settings, writes the seal into them, and takes it out again.

The seal's contents come from the host, which has a TOML library.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

#: Each of these makes an installer read other settings than the sealed ones.
DISPLACING_VARIABLES = (
    "PIP_CONFIG_FILE",
    "PIP_CONSTRAINT",
    "PIP_NO_BINARY",
    "UV_CONFIG_FILE",
    "UV_NO_CONFIG",
)
IMAGE_STATE = Path("/opt/rocmimg")
GUARD_STATE = Path(sys.prefix, "share", "rocmimg")
UNDO = GUARD_STATE / "undo.json"


def current_settings() -> dict[str, Any]:
    variables = {name: os.environ[name] for name in DISPLACING_VARIABLES if os.environ.get(name)}
    pip_file = variables.get("PIP_CONFIG_FILE", os.path.join(sys.prefix, "pip.conf"))
    config_folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    lower_pip_files = [*(f"{folder}/pip/pip.conf" for folder in config_folders), "/etc/pip.conf"]
    lower_pip_files += [
        os.path.expanduser(path) for path in ("~/.pip/pip.conf", "~/.config/pip/pip.conf")
    ]
    uv_file = variables.get("UV_CONFIG_FILE") or _uv_file(config_folders)
    paths = [pip_file, uv_file, *lower_pip_files, *variables.get("PIP_CONSTRAINT", "").split()[:1]]
    return {
        "variables": variables,
        "pip_file": pip_file,
        "lower_pip_files": lower_pip_files,
        "uv_file": uv_file,
        "contents": {path: text for path in paths if (text := _read(path)) is not None},
    }


def _uv_file(config_folders: list[str]) -> str:
    # uv reads only the first machine-wide file that exists.
    candidates: list[str] = [
        *(f"{folder}/uv/uv.toml" for folder in config_folders),
        "/etc/uv/uv.toml",
    ]
    default = candidates[0] if os.environ.get("XDG_CONFIG_DIRS") else candidates[-1]
    existing = [path for path in candidates if os.path.isfile(path)]
    chosen = Path(existing[0] if existing else default)
    nearest = next(path for path in (chosen, *chosen.parents) if path.exists())
    if os.access(nearest, os.W_OK):
        return str(chosen)
    return os.path.join(
        os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "uv", "uv.toml"
    )


def _read(path: str) -> str | None:
    return (
        Path(path).read_text("utf-8", "replace")
        if os.path.isfile(path) and os.access(path, os.R_OK)
        else None
    )


def write_files(files: Mapping[str, str]) -> None:
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if os.path.islink(
            name
        ):  # what it leads to may be shared with other environments, or be in a repository
            os.unlink(name)
        Path(name).write_text(text, "utf-8")
        if text.startswith("#!"):
            Path(name).chmod(0o755)


def apply_guard(files: Mapping[str, str]) -> None:
    """Write the files, first noting what they held so that even a half-finished guard can be undone."""
    folders = {
        str(folder)
        for name in (*files, str(UNDO))
        for folder in Path(name).parents
        if not folder.exists()
    }
    notes = {
        "files": {name: [_read(name), text] for name, text in files.items()},
        "folders": sorted(folders),
    }
    links = {name: os.readlink(name) for name in files if os.path.islink(name)}
    write_files({str(UNDO): json.dumps(notes | {"links": links})})
    write_files(files)


def undo_guard() -> dict[str, Any]:
    """Restore what `apply_guard` changed. A file that was edited since is kept beside the restored one."""
    if not UNDO.exists():
        return {"guarded": False, "kept": []}
    notes, kept = json.loads(UNDO.read_text("utf-8")), []
    for name, (before, written) in notes["files"].items():
        now, link = _read(name), notes.get("links", {}).get(name)
        if os.path.islink(name) if link else now == before:
            continue
        if now not in (None, written, before):
            kept.append(f"{name}.rocmimg-edited")
            write_files({kept[-1]: now or ""})
        if link:
            Path(name).unlink(missing_ok=True)
            os.symlink(link, name)
        elif before is None:
            Path(name).unlink()
        else:
            write_files({name: before})
    for file in (UNDO, *GUARD_STATE.glob("*.jsonl.gz")):
        file.unlink()
    for folder in map(Path, reversed(notes["folders"])):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    return {"guarded": True, "kept": kept}
