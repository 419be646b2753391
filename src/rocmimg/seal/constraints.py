"""The constraints that hold pip and uv to the protected packages."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from packaging.version import InvalidVersion, Version

from rocmimg.policy import load_policy

# No release has these versions, and the label shows in the installer's error.
CUDA_BLOCKED = "0+cuda.build.blocked"
ALIAS = "triton"


def triton_slot(versions: Mapping[str, str]) -> str | None:
    """The installed distribution that provides triton/."""
    return next((name for name in load_policy().triton_names if name in versions), None)


def alias_version(versions: Mapping[str, str]) -> str | None:
    """The version for a metadata-only `triton`, if Triton is installed under another name."""
    name = triton_slot(versions)
    if name in (None, ALIAS):
        return None
    version = versions[str(name)]
    return version if "+" in version else f"{version}+rocm"


def is_valid_version(version: str) -> bool:
    try:
        Version(version)
    except InvalidVersion:  # Debian's packages may have these
        return False
    return True


def pins(versions: Mapping[str, str], protected: Collection[str]) -> dict[str, str]:
    """From distribution metadata: `pip freeze` and `__version__` both spell ROCm builds wrongly."""
    found = {name: versions[name] for name in sorted(protected) if is_valid_version(versions[name])}
    return found | ({ALIAS: alias} if (alias := alias_version(versions)) else {})


def denied(installed: Collection[str]) -> dict[str, str]:
    policy = load_policy()
    return {
        name: CUDA_BLOCKED
        for name in sorted({*policy.base_only_names, *policy.cuda_only})
        if name not in installed
    }


def constraint_lines(versions: Mapping[str, str], protected: Collection[str]) -> list[str]:
    exact = pins(versions, protected)
    return [f"{name}=={version}" for name, version in (exact | denied({*versions, *exact})).items()]


def constraints_text(versions: Mapping[str, str], protected: Collection[str]) -> str:
    """Without the seal's alias, the pin on `triton` makes installers refuse rather than overwrite."""
    header = f"# Written by rocmimg. Protected packages are pinned; {CUDA_BLOCKED} keeps a CUDA build out."
    return "\n".join([header, *constraint_lines(versions, protected), ""])
