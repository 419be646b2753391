"""The constraints that hold pip and uv to the protected packages."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from packaging.version import InvalidVersion, Version

from rocmimg.policy import load_policy

# No release has these versions, and the label shows in the installer's error.
CUDA_BLOCKED = "0+cuda.build.blocked"
ALIAS = "triton"


def installed_triton(versions: Mapping[str, str]) -> str | None:
    """Return the name of the distribution that provides triton/, if there is one."""
    return next((name for name in load_policy().triton_names if name in versions), None)


def alias_version(versions: Mapping[str, str]) -> str | None:
    """Return a version for a metadata-only `triton`, if Triton is installed under another name."""
    name = installed_triton(versions)
    if name is None or name == ALIAS:
        return None
    version = versions[name]
    return version if "+" in version else f"{version}+rocm"


def is_valid_version(version: str) -> bool:
    """Say whether installers can read a version. Those of Debian's packages may be invalid."""
    try:
        Version(version)
    except InvalidVersion:
        return False
    return True


def pins(versions: Mapping[str, str], protected: Collection[str]) -> dict[str, str]:
    """Return the version to which each protected name is held.

    `versions` must come from distribution metadata: `pip freeze` and `__version__` both spell
    ROCm builds wrongly.
    """
    found = {name: versions[name] for name in sorted(protected) if is_valid_version(versions[name])}
    if alias := alias_version(versions):
        found[ALIAS] = alias
    return found


def constraint_lines(versions: Mapping[str, str], protected: Collection[str]) -> list[str]:
    """Return the pins, and then what blocks each CUDA build that is not installed."""
    policy = load_policy()
    held = pins(versions, protected)
    for name in sorted({*policy.base_only_names, *policy.cuda_only}):
        if name not in versions:
            held.setdefault(name, CUDA_BLOCKED)
    lines = [f"{name}=={version}" for name, version in held.items()]
    for name, entry in policy.partly_cuda.items():
        if name not in held and (name not in versions or entry.is_usable(versions[name])):
            lines.append(f"{name}{entry.usable}")
    return lines


def constraints_text(versions: Mapping[str, str], protected: Collection[str]) -> str:
    """Return a constraints file.

    Used without the seal's alias, its pin on `triton` makes installers refuse rather than
    overwrite.
    """
    header = (
        "# Written by rocmimg. Protected packages are pinned; "
        f"{CUDA_BLOCKED} keeps a CUDA build out."
    )
    return "\n".join([header, *constraint_lines(versions, protected), ""])
