"""Gives the reasons behind a resolution: what moved, what that breaks, and what was held back."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from rocmimg.image.inventory import Installed
from rocmimg.plan import stubs
from rocmimg.plan.backends import requirements_of_release
from rocmimg.plan.context import Context
from rocmimg.plan.lock import Resolution
from rocmimg.plan.needs import ProjectNeeds
from rocmimg.plan.problem import Pins, Problem
from rocmimg.policy import load_policy
from rocmimg.probe.requirements import Break, find_breaks
from rocmimg.project.findings import Action, Finding
from rocmimg.project.metadata import Metadata
from rocmimg.project.need import Need, needs_in
from rocmimg.system import process


@dataclass(frozen=True)
class WithoutBase:
    """What the index would give if the base suited everyone."""

    pins: Pins
    #: Why that is unknown, if it is.
    failure: str | None = None


class Explainer:
    """Turns a solution into the findings of a plan."""

    def __init__(
        self,
        context: Context,
        needs: ProjectNeeds,
        supplied: Sequence[Metadata],
        problem: Problem,
        pins: Pins,
    ) -> None:
        self._context = context
        self._inventory = context.inventory
        self._fixed_versions = context.rules.fixed_versions
        self._needs = needs
        self._problem = problem
        self._pins = pins
        self._added = problem.additions(pins)
        # Each call runs uv.
        self._requirements_of = functools.cache(functools.partial(requirements_of_release, context))

        #: The version and the requirements of each package of the finished image. Those of an
        #: added package are left empty, because uv has already met them.
        self._final: dict[str, tuple[str, list[str]]] = {}
        for name, dist in self._inventory.distributions.items():
            self._final[name] = (dist.version, dist.requires)
        for name, pin in self._added.items():
            self._final[name] = (pin.version, [])
        for package in supplied:
            self._final[package.name] = (package.version, package.requires)
        versions = {name: version for name, (version, _) in self._final.items()}
        self._versions = stubs.with_aliases(versions)

    def explain(self, without_base: WithoutBase) -> Resolution:
        """Return a resolution that has everything but its packages."""
        lagging = sorted(self._problem.lagging(self._pins, without_base.pins))
        newest = {name: without_base.pins[name].version for name in lagging}
        with process.thread_pool(8) as pool:  # each finding may ask the index
            held_back = pool.map(self._held_back, newest, newest.values())
            breaks = [*self._new_breaks(), *self._broken_by_overrides(pool)]
            findings = [_overruled(item) for item in breaks]
            findings += pool.map(lambda name: self._addition(name, breaks), sorted(self._added))
            findings += held_back
        if without_base.failure is not None:
            reason = f"resolving without the base failed: {without_base.failure}"
            findings.append(Finding(Action.HELD_BACK, "", "unknown", reason))
        declared = sorted({(item.package, item.needs) for item in breaks})
        return Resolution(inputs="", findings=findings, declared_breaks=declared, newest=newest)

    def _needs_of(self, name: str, version: str | None = None) -> list[Need]:
        """Return the requirements of the chosen release, or of another. Extras count too."""
        if version or name in self._added:
            lines = self._requirements_of(name, version or self._added[name].version)
        elif name in self._final:
            _, lines = self._final[name]
        else:
            lines = []
        extras = stubs.extras_in(lines)
        return [need for need in needs_in(lines) if need.applies(self._context.markers, extras)]

    def _demands(self, parent: str, name: str) -> list[Need]:
        """Return what `parent` asks of `name`: plainly if it does, or else through its extras."""
        needs = [need for need in self._needs_of(parent) if need.name == name]
        extras = load_policy().protected.extras.get(parent, ())
        plain = [need for need in needs if need.applies(self._context.markers, extras)]
        return plain or needs

    def _is_met(self, need: Need) -> bool:
        return need.accepts(self._versions[need.name], protected=need.name in self._fixed_versions)

    def _unmet(self, needs: Iterable[Need]) -> Iterator[Need]:
        """Yield the requirements that the chosen versions rule out."""
        for need in needs:
            is_relevant = need.name in self._versions and need.applies(self._context.markers)
            if is_relevant and not self._is_met(need):
                yield need

    def _parents_against(self, name: str, version: str) -> list[str]:
        """Return a phrase for each requirement of another package that rules this version out."""
        causes = []
        for parent in self._pins[name].via:
            for need in self._demands(parent, name):
                if not need.accepts(version):
                    causes.append(f"{parent} needs {need.label}")
        return causes

    def _new_breaks(self) -> Iterator[Break]:
        """Yield the requirements of base packages and components that the solution leaves unmet."""
        policy = load_policy()
        inherited = {(item.package, item.needs) for item in self._inventory.breaks}
        breaks = find_breaks(
            self._final,
            self._context.markers,
            self._fixed_versions,
            policy.triton_names,
            policy.protected.extras,
        )
        for item in breaks:
            if (item.package, item.needs) not in inherited and item.needs not in self._needs.local:
                yield item

    def _broken_by_overrides(self, pool: Executor) -> Iterator[Break]:
        """Yield the requirements of added packages that an override overruled."""
        parents = []
        names = []
        for override in map(Need.parse, self._problem.overrides):
            pin = self._pins.get(override.name)
            for parent in pin.via if pin else ():
                if parent in self._added:
                    parents.append(parent)
                    names.append(override.name)
        for parent, needs in zip(parents, pool.map(self._demands, parents, names), strict=True):
            for need in needs:
                if not self._is_met(need):
                    yield Break(parent, need.name, need.label, self._versions[need.name])

    def _addition(self, name: str, breaks: list[Break]) -> Finding:
        pin = self._pins[name]
        old = self._inventory.distributions.get(name)
        if old is None:
            users = list(pin.via)
            if name in self._needs.root_names:
                users.insert(0, self._context.recipe.name)
            return Finding(Action.ADDED, name, f"{name} {pin.version}", f"for {', '.join(users)}")

        reason = "; ".join(dict.fromkeys(self._causes_of_change(old)))
        if not reason:
            reason = "its old release does not suit what else changed, or the lock has this one"
        broken = sorted({item.package for item in breaks if item.needs == name})
        if broken:
            reason += f"; this breaks {', '.join(broken)}"
        subject = f"{name} {old.version} -> {pin.version}"
        return Finding(Action.CHANGED, name, subject, reason, warning=bool(broken))

    def _causes_of_change(self, old: Installed) -> list[str]:
        """Return the nearest reasons why a package of the base could not stay."""
        limits = (*self._problem.overrides, *self._problem.constraints)
        causes = []
        for need in (*self._needs.roots, *map(Need.parse, limits)):
            if need.name == old.name and not need.accepts(old.version):
                causes.append(f"the project or recipe asks for {need.label}")
        if not causes:
            causes = self._parents_against(old.name, old.version)
        if not causes:
            unmet = self._unmet(needs_in(old.requires))
            causes = [f"{old.version} needs {need.label}" for need in unmet]
        return causes

    def _held_back(self, name: str, newest: str) -> Finding:
        causes = []
        for need in self._unmet(self._needs_of(name, newest)):
            holder = self._who_holds(need.name)
            causes.append(f"{newest} needs {need.label}, and {holder} {self._versions[need.name]}")
        if not causes:
            causes = self._parents_against(name, newest)
        subject = f"{name} {self._added[name].version}, not {newest}"
        reason = "; ".join(causes) or "its newer dependencies do not suit the base"
        return Finding(Action.HELD_BACK, name, subject, reason)

    def _who_holds(self, name: str) -> str:
        """Return the words before a version, such as "vllm keeps it at"."""
        if name in self._fixed_versions:
            return "the base has"
        parents = self._pins[name].via if name in self._pins else ()
        holders = [parent for parent in parents if parent in self._fixed_versions]
        return f"{' and '.join(holders) or 'the rest'} keeps it at"


def _overruled(item: Break) -> Finding:
    outcome = f"gets {item.found}" if item.found else "goes without"
    reason = f"{item.package} asks for it, and {outcome}"
    return Finding(Action.OVERRULED, item.needs, item.requirement, reason, warning=True)
