"""The files that keep pip and uv off the protected packages after the build."""

from __future__ import annotations

import configparser
import io
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocmimg.errors import InputError
from rocmimg.image.inventory import InstallerSettings, Inventory
from rocmimg.project.need import Need
from rocmimg.seal import constraints
from rocmimg.system.textfiles import parse_toml


@dataclass(frozen=True)
class Seal:
    #: Whole contents, by absolute path.
    files: dict[str, str]
    #: What the `seal` check looks for.
    expected: dict[str, Any]


def make_seal(
    inventory: Inventory, versions: Mapping[str, str], protected: Collection[str], state: Path
) -> Seal:
    """`versions` is the whole installed set that it seals; `state` is a folder of our own."""
    settings = inventory.installer_settings
    if settings.pip_file == os.devnull or "UV_NO_CONFIG" in settings.variables:
        hint = "Unset PIP_CONFIG_FILE and UV_NO_CONFIG."
        raise InputError(
            "the installers are told to read no settings, so they cannot be sealed", hint
        )
    lines, exact = (
        constraints.constraint_lines(versions, protected),
        constraints.pins(versions, protected),
    )
    text, own_file = (
        constraints.constraints_text(versions, protected),
        str(state / "constraints.txt"),
    )
    pinned = lines[: len(exact)]

    files = {own_file: text}
    files[settings.pip_file] = _pip_settings(settings, own_file, exact)
    files[settings.uv_file] = _uv_settings(settings, lines, exact)
    required = {
        own_file: pinned,
        settings.pip_file: [own_file, "no-binary"],
        settings.uv_file: pinned,
    }
    # The variable goes before pip.conf, so the pins must also be in the file that it names.
    for path in settings.variables.get("PIP_CONSTRAINT", "").split()[:1]:
        if path != own_file:
            files[path], required[path] = (
                _with_pins(settings.contents.get(path, ""), lines),
                pinned,
            )
    if alias := constraints.alias_version(versions):
        # Its RECORD lists only itself, so uninstalling it leaves the real Triton alone.
        info = f"{constraints.ALIAS}-{alias}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {constraints.ALIAS}\nVersion: {alias}\n"
        contents = {
            "METADATA": f"{metadata}Summary: Stands for {constraints.triton_slot(versions)}\n",
            "INSTALLER": "rocmimg\n",
        }
        contents["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        contents["RECORD"] = "".join(f"{info}/{name},,\n" for name in (*contents, "RECORD"))
        files |= {
            f"{inventory.site_packages}/{info}/{name}": content
            for name, content in contents.items()
        }
        required[f"{inventory.site_packages}/{info}/METADATA"] = [metadata]
    return Seal(files, {"files": required, "variables": settings.variables})


def _is_replaced(line: str, names: Collection[str]) -> bool:
    """Whether an existing constraint gives way to ours: an older pin, or a block on something now installed."""
    try:
        return Need.parse(line.partition(" #")[0]).name in names or line.endswith(
            constraints.CUDA_BLOCKED
        )
    except InputError:  # a comment or an option, which is not ours to judge
        return False


def _merged(existing: list[str], lines: list[str]) -> list[str]:
    names = {line.partition("==")[0] for line in lines}
    return [line for line in existing if not _is_replaced(line, names)] + lines


def _with_pins(existing: str, lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in _merged(existing.splitlines(), lines))


def _pip_settings(settings: InstallerSettings, own_file: str, protected: Collection[str]) -> str:
    def parsed(*paths: str) -> configparser.RawConfigParser:
        parser = configparser.RawConfigParser(strict=False)
        for path in paths:
            try:
                parser.read_string(settings.contents.get(path, ""), path)
            except configparser.Error as error:
                raise InputError(
                    f"cannot read pip's settings in {path}", "Correct that file."
                ) from error
        return parser

    effective, ours = (
        parsed(*settings.lower_pip_files, settings.pip_file),
        parsed(settings.pip_file),
    )
    if not ours.has_section("install"):
        ours.add_section("install")
    for option, values in (("constraint", [own_file]), ("no-binary", protected)):
        # Ours hides the value of every lower file and section, so it has to repeat it.
        old = effective.get(
            "install", option, fallback=effective.get("global", option, fallback="")
        )
        separator = "," if option == "no-binary" else " "
        ours.set(
            "install",
            option,
            separator.join(dict.fromkeys([*old.replace(separator, " ").split(), *values])),
        )
    output = io.StringIO()
    ours.write(output)
    return output.getvalue()


def _uv_settings(settings: InstallerSettings, lines: list[str], protected: Collection[str]) -> str:
    import tomlkit

    text = settings.contents.get(settings.uv_file, "")
    old = parse_toml(text, Path(settings.uv_file))
    document = tomlkit.parse(text)
    values = {
        "constraint-dependencies": _merged(old.get("constraint-dependencies", []), lines),
        "no-binary-package": list(dict.fromkeys([*old.get("no-binary-package", []), *protected])),
    }
    for key, value in values.items():
        document[key] = tomlkit.item(value).multiline(True)
    return tomlkit.dumps(document)


def unset_hook(values: Mapping[str, str]) -> str:
    """A .pth line. A Dockerfile cannot unset a variable, and `docker exec` skips entrypoints."""
    return f"import os; [os.environ.pop(k) for k, v in {dict(values)!a}.items() if os.environ.get(k) == v]\n"
