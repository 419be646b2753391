"""Checks on the installed set as a whole."""

from __future__ import annotations

from ..dists import installed
from ..inventory import marker_environment
from ..seal import current_settings
from ..vocabulary import Status
from .model import Expected, Result, some


def installed_set_is_locked(expected: Expected) -> Result:
    if expected.locked is None:
        return Result(Status.NOT_CHECKED, "there is no lock, as rocmimg did not build this")
    found = {name: dist.version for name, dist in installed().items()}
    problems = []
    for name in sorted({*found, *expected.locked}.difference(expected.unlocked)):
        wanted = expected.locked.get(name)
        if name not in found:
            problems.append(f"{name} is missing")
        elif name not in expected.locked:
            problems.append(f"{name} {found[name]} is not in the lock")
        elif wanted and not _same_version(found[name], wanted, ignore_local=name in expected.built):
            problems.append(f"{name} is {found[name]}, not {wanted}")
    if problems:
        fix = "Something installs packages by itself: put them in the recipe's `add` instead."
        return Result(Status.FAILED, f"{some(problems, 10, '; ')}. {fix}")
    return Result(Status.PASSED, f"all {len(found)} packages are as locked")


def _same_version(found: str, wanted: str, ignore_local: bool) -> bool:
    if ignore_local:
        found, wanted = found.partition("+")[0], wanted.partition("+")[0]
    if found == wanted:
        return True
    try:  # an index spells 2024.01 as 2024.1
        from ..requirements import Version

        return Version(found) == Version(wanted)
    except (ImportError, ValueError):
        return False


def requirements_hold(expected: Expected) -> Result:
    try:
        from ..requirements import find_breaks
    except ImportError:
        return Result(
            Status.NOT_CHECKED, "neither packaging nor pip is installed to read requirements with"
        )
    dists = installed()
    packages = {name: (dist.version, dist.requires) for name, dist in dists.items()}
    protected = [name for name, dist in dists.items() if expected.protects(dist)]
    breaks = find_breaks(packages, marker_environment(), protected, expected.rules["triton_names"])
    if breaks and expected.inherited_breaks is None:
        return Result(
            Status.WARNING,
            f"{some(breaks, separator='; ')}. Pass --base to tell new breaks from inherited ones.",
        )
    inherited = [
        item for item in breaks if [item.package, item.needs] in (expected.inherited_breaks or [])
    ]
    new = [
        item
        for item in breaks
        if item not in inherited
        and not any(
            by in ("*", item.package) and needs in ("*", item.needs)
            for by, needs in expected.declared_breaks
        )
    ]
    if new:
        fix = "Add what is missing, or declare the break with `drop`, `override` or `no-deps`."
        return Result(Status.FAILED, f"{some(new, 10, '; ')}. {fix}")
    return Result(
        Status.PASSED,
        f"no new break ({len(inherited)} inherited, {len(breaks) - len(inherited)} declared)",
    )


def seal_holds(expected: Expected) -> Result:
    if expected.seal is None:
        return Result(
            Status.NOT_CHECKED, "this environment was never sealed; `rocmimg guard` seals it"
        )
    now, problems = current_settings(), []
    for name, value in now["variables"].items():
        if expected.seal["variables"].get(name) != value:
            problems.append(f"{name} is set, and displaces it")
    for path, texts in expected.seal["files"].items():
        try:
            with open(path, encoding="utf-8") as file:
                content = file.read()
        except OSError:
            content = ""
        if lost := [text for text in texts if text not in content]:
            problems.append(f"{path} no longer has {lost[0]!r}")
    if problems:
        return Result(
            Status.FAILED,
            f"the seal is open: {some(problems, separator='; ')}. Undo that, or run `rocmimg guard`.",
        )
    return Result(Status.PASSED, "pip and uv will keep the protected packages")
