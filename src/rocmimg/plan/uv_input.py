"""Writes a problem as the files that `uv pip compile` reads."""

from __future__ import annotations

import datetime
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rocmimg.plan.problem import Problem
from rocmimg.project.metadata import Metadata
from rocmimg.system import storage

_WHEEL_FILE = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_problem(problem: Problem, folder: Path, output_name: str) -> list[str]:
    """Write the files into `folder`, and return the arguments for a uv that runs there."""
    _write_lines(folder / "roots", problem.roots)
    _write_lines(folder / "uv.toml", _settings(problem))
    arguments = ["roots", "--config-file=uv.toml", f"--output-file={output_name}"]
    lists = {
        "constraints": problem.constraints,
        "overrides": problem.overrides,
        "excludes": problem.excludes,
    }
    for name, lines in lists.items():
        if lines:
            _write_lines(folder / name, lines)
            arguments.append(f"--{name}={name}")
    if problem.preferences:
        # uv prefers what its output file already says.
        pins = [f"{name}=={version}" for name, version in problem.preferences.items()]
        _write_lines(folder / output_name, pins)
    if problem.stubs:
        arguments.append(f"--find-links={_stub_folder(problem.stubs)}")
    if problem.wheels_only:
        arguments.append("--only-binary=:all:")
    return arguments


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")


def _settings(problem: Problem) -> list[str]:
    """Return the lines of our own uv.toml, which hides every other, as --no-config would."""
    lines = []
    if problem.exclude_newer:
        next_day = problem.exclude_newer + datetime.timedelta(days=1)
        lines.append(f'exclude-newer = "{next_day}T00:00:00Z"')
    if problem.index:
        lines += _array_entry("index", {"url": problem.index, "exclude-newer": False})
    for name in problem.leaves:
        lines += _array_entry("dependency-metadata", {"name": name})
    for known in problem.known:
        fields = {
            "name": known.name,
            "version": known.version,
            "requires-dist": known.requires,
            "provides-extra": known.extras,
        }
        if known.requires_python:
            fields["requires-python"] = known.requires_python
        lines += _array_entry("dependency-metadata", fields)
    return lines


def _array_entry(array: str, fields: Mapping[str, object]) -> list[str]:
    # JSON's strings, booleans and lists of strings are valid TOML.
    return [f"[[{array}]]", *(f"{key} = {json.dumps(value)}" for key, value in fields.items())]


def _stub_folder(stubs: Sequence[Metadata]) -> Path:
    def fill(folder: Path) -> None:
        for stub in stubs:
            _write_stub_wheel(stub, folder)

    return storage.cached_folder("stubs", storage.digest(stubs), fill)


def _write_stub_wheel(stub: Metadata, folder: Path) -> None:
    stem = f"{stub.name.replace('-', '_')}-{stub.version}"
    lines = ["Metadata-Version: 2.1", f"Name: {stub.name}", f"Version: {stub.version}"]
    lines += [f"Provides-Extra: {extra}" for extra in stub.extras]
    lines += [f"Requires-Dist: {line}" for line in stub.requires]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", _WHEEL_FILE)
