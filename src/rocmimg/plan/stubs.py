"""Shows the base to the resolver, as wheels that hold only metadata."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, is_normalized_name
from packaging.version import Version

from rocmimg.image.inventory import Installed, Inventory
from rocmimg.policy import load_policy
from rocmimg.probe.requirements import applies, as_release, parse_all
from rocmimg.project.manifest import Metadata
from rocmimg.project.rules import changed, name_of
from rocmimg.seal.constraints import is_valid, triton_slot

LABEL = "+base"


def stub_version(version: str, *, fixed: bool) -> str:
    """With a local label, or the index's wheel of the same version would win."""
    version = as_release(version) if fixed else str(Version(version))
    return version if "+" in version else version + LABEL


def with_aliases(versions: Mapping[str, str]) -> dict[str, str]:
    """Whichever of Triton's names is asked for, the installed one answers."""
    slot = triton_slot(versions)
    return {
        **(dict.fromkeys(load_policy().triton_names, versions[slot]) if slot else {}),
        **versions,
    }


def bare_stubs(fixed: Mapping[str, str]) -> list[Metadata]:
    return [
        Metadata(name, stub_version(version, fixed=True), [])
        for name, version in fixed.items()
        if is_valid(version)
    ]


def make_stubs(
    inventory: Inventory,
    fixed: Mapping[str, str],
    supplied: Sequence[Metadata],
    own_pins: Mapping[str, SpecifierSet],
) -> list[Metadata]:
    """The whole base is stubbed: a preference alone loses when the index's metadata differs from the base's.

    `fixed` has the versions that cannot move. `supplied` has the recipe's own packages, and `own_pins` the project's
    and the recipe's ranges.
    """
    stubs = {stub.name: stub for stub in bare_stubs(fixed)}
    for dist in inventory.distributions.values():
        if is_valid(dist.version) and is_normalized_name(dist.name):
            lines = list(_base_requirements(dist, inventory, fixed, own_pins))
            version = stub_version(dist.version, fixed=dist.name in fixed)
            stubs[dist.name] = Metadata(dist.name, version, lines, extras=extras_in(dist.requires))
    for package in supplied:
        # What these ask of the base is reported afterwards; the base would not move for them anyway.
        requires = [
            changed(need, "" if name_of(need) in fixed else str(need.specifier))
            for need in parse_all(package.requires)
        ]
        version = stub_version(package.version, fixed=True)
        stubs[package.name] = replace(
            package,
            version=version,
            requires=list(map(str, requires)),
            extras=extras_in(package.requires),
        )
    return [stubs[name] for name in sorted(stubs)]


def extras_in(lines: Sequence[str]) -> list[str]:
    return sorted(
        {
            canonicalize_name(extra)
            for extra in re.findall(r"""extra\s*==\s*["'](.+?)["']""", " ".join(lines))
        }
    )


def _base_requirements(
    dist: Installed,
    inventory: Inventory,
    fixed: Mapping[str, str],
    own_pins: Mapping[str, SpecifierSet],
) -> Iterator[str]:
    protected = dist.name in fixed
    broken = {item.needs for item in inventory.breaks if item.package == dist.name}
    for parsed in parse_all(dist.requires):
        name, requirement = name_of(parsed), changed(parsed, "") if parsed.url else parsed
        if name in broken:
            continue
        if name in fixed:
            if protected or applies(requirement, inventory.markers):
                requirement = changed(requirement, "")
        elif protected and _gives_way(requirement, own_pins, inventory):
            continue
        yield str(requirement)


def _gives_way(
    requirement: Requirement, own_pins: Mapping[str, SpecifierSet], inventory: Inventory
) -> bool:
    """Whether a protected package's requirement is left out. A uv override would blind the resolver to all others."""
    name, policy = name_of(requirement), load_policy()
    if name not in inventory.distributions and (policy.base_only(name) or name in policy.cuda_only):
        return True
    return name in own_pins and (own_pins[name] & requirement.specifier).is_unsatisfiable()
