"""Gives the reasons behind a resolution: what moved, what that breaks, and what the base held back."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.version import Version

from rocmimg.plan import stubs
from rocmimg.plan.lock import Resolution
from rocmimg.plan.packages import Workshop
from rocmimg.plan.resolver import additions
from rocmimg.plan.uv import Pin, Problem
from rocmimg.plan.wants import Wants
from rocmimg.policy import load_policy
from rocmimg.probe.requirements import Break, applies, find_breaks, parse_all, satisfies
from rocmimg.project.findings import ADDED, CHANGED, HELD_BACK, OVERRULED, Finding
from rocmimg.project.manifest import Metadata
from rocmimg.project.rules import name_of, shown
from rocmimg.system import process


def behind(pins: Mapping[str, Pin], problem: Problem, free: Mapping[str, Pin]) -> set[str]:
    """Additions that are older than the release that `free` has."""
    return {
        name
        for name, pin in additions(pins, problem).items()
        if name in free and Version(free[name].version) > Version(pin.version)
    }


@dataclass
class Explainer:
    workshop: Workshop
    wants: Wants
    supplied: Sequence[Metadata]
    problem: Problem
    pins: Mapping[str, Pin]

    def __post_init__(self) -> None:
        self.inventory, self.rules = self.workshop.resolver.uv.inventory, self.workshop.rules
        self.fixed = {name: version for name, (version, _) in (self.rules.provided or {}).items()}
        self._requirements_of = functools.cache(self.workshop.requirements_of)  # each call runs uv
        self.added = additions(self.pins, self.problem)
        self.final = {
            name: (dist.version, dist.requires)
            for name, dist in self.inventory.distributions.items()
        }
        self.final |= {name: (pin.version, []) for name, pin in self.added.items()}
        self.final |= {
            package.name: (package.version, package.requires) for package in self.supplied
        }
        self.versions = stubs.with_aliases(
            {name: version for name, (version, _) in self.final.items()}
        )

    def explain(self, free: Mapping[str, Pin] | str) -> Resolution:
        unhindered = {} if isinstance(free, str) else free
        newest = {
            name: unhindered[name].version
            for name in sorted(behind(self.pins, self.problem, unhindered))
        }
        with process.thread_pool(8) as pool:  # each may ask the index
            held_back = pool.map(self._held_back, newest, newest.values())
            breaks = [*self._new_breaks(), *self._overruled_third_parties(pool)]
            findings = [self._overruled(item) for item in breaks]
            findings += pool.map(
                lambda name: self._addition(name, self.pins[name], breaks), sorted(self.added)
            )
            findings += held_back
        if isinstance(free, str):
            findings.append(
                Finding(HELD_BACK, "", "unknown", f"resolving without the base failed: {free}")
            )
        declared = sorted({(item.package, item.needs) for item in breaks})
        return Resolution(inputs="", findings=findings, declared_breaks=declared, newest=newest)

    def _requirements(self, name: str, version: str | None = None) -> list[Requirement]:
        """Of the installed release, or of another. Those behind an extra are included."""
        if version or name in self.added:
            lines = self._requirements_of(name, version or self.added[name].version)
        else:
            lines = self.final.get(name, ("", []))[1]
        return [
            need
            for need in parse_all(lines)
            if applies(need, self.inventory.markers, stubs.extras_in(lines))
        ]

    def _demands(self, parent: str, name: str) -> list[Requirement]:
        """What `parent` asks of `name`: its plain requirement if it has one, or else those of its extras."""
        needs = [need for need in self._requirements(parent) if name_of(need) == name]
        extras = load_policy().protected.extras.get(parent, ())
        return [need for need in needs if applies(need, self.inventory.markers, extras)] or needs

    def _new_breaks(self) -> list[Break]:
        policy, inherited = (
            load_policy(),
            {(item.package, item.needs) for item in self.inventory.breaks},
        )
        found = find_breaks(
            self.final,
            self.inventory.markers,
            self.fixed,
            policy.triton_names,
            policy.protected.extras,
        )
        return [
            item
            for item in found
            if (item.package, item.needs) not in inherited and item.needs not in self.wants.local
        ]

    def _overruled_third_parties(self, pool: Executor) -> Iterator[Break]:
        names = [
            name
            for line in self.problem.overrides
            if (name := name_of(Requirement(line))) in self.pins
        ]
        pairs = [
            (parent, name)
            for name in names
            for parent in self.pins[name].via
            if parent in self.added
        ]
        for (parent, name), needs in zip(
            pairs, pool.map(lambda pair: self._demands(*pair), pairs), strict=True
        ):
            for need in needs:
                if not satisfies(self.versions[name], need, protected=name in self.fixed):
                    yield Break(parent, name, shown(need), self.versions[name])

    def _overruled(self, item: Break) -> Finding:
        outcome = f"gets {item.found}" if item.found else "goes without"
        return Finding(
            OVERRULED,
            item.needs,
            item.requirement,
            f"{item.package} asks for it, and {outcome}",
            warning=True,
        )

    def _addition(self, name: str, pin: Pin, breaks: list[Break]) -> Finding:
        old = self.inventory.distributions.get(name)
        roots = [root for root in self.wants.roots if name_of(root) == name]
        if old is None:
            return Finding(
                ADDED,
                name,
                f"{name} {pin.version}",
                f"for {', '.join([self.rules.recipe.name] * bool(roots) + [*pin.via])}",
            )
        own = [
            *roots,
            *(Requirement(line) for line in (*self.problem.overrides, *self.problem.constraints)),
        ]
        causes = [
            f"the project or recipe asks for {shown(need)}"
            for need in own
            if name_of(need) == name and not satisfies(old.version, need)
        ]
        for parent in [] if causes else pin.via:
            causes += [
                f"{parent} needs {shown(need)}"
                for need in self._demands(parent, name)
                if not satisfies(old.version, need)
            ]
        if not causes:
            causes = [
                f"{old.version} needs {shown(need)}"
                for need in self._unmet(parse_all(old.requires))
            ]
        reason = (
            "; ".join(dict.fromkeys(causes))
            or "its old release does not suit what else changed, or the lock has this one"
        )
        if broken := sorted({item.package for item in breaks if item.needs == name}):
            reason += f"; this breaks {', '.join(broken)}"
        return Finding(
            CHANGED, name, f"{name} {old.version} -> {pin.version}", reason, warning=bool(broken)
        )

    def _unmet(self, requirements: Iterable[Requirement]) -> Iterator[Requirement]:
        """Those that the chosen versions rule out."""
        for need in requirements:
            name = name_of(need)
            if (
                name in self.versions
                and applies(need, self.inventory.markers)
                and not satisfies(self.versions[name], need, protected=name in self.fixed)
            ):
                yield need

    def _held_back(self, name: str, newest: str) -> Finding:
        causes = []
        for need in self._unmet(self._requirements(name, newest)):
            other = name_of(need)
            holders = [
                parent
                for parent in (self.pins[other].via if other in self.pins else ())
                if parent in self.fixed
            ]
            holder = (
                "the base has"
                if other in self.fixed
                else f"{' and '.join(holders) or 'the rest'} keeps it at"
            )
            causes.append(f"{newest} needs {shown(need)}, and {holder} {self.versions[other]}")
        for parent in [] if causes else self.pins[name].via:
            causes += [
                f"{parent} needs {shown(need)}"
                for need in self._demands(parent, name)
                if not satisfies(newest, need)
            ]
        subject = f"{name} {self.added[name].version}, not {newest}"
        return Finding(
            HELD_BACK,
            name,
            subject,
            "; ".join(causes) or "its newer dependencies do not suit the base",
        )
