"""Resolves the project against the base, and refuses what would harm it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from rocmimg.errors import BuildError, InputError, RefusedError
from rocmimg.plan import stubs
from rocmimg.plan.explain import Explainer, behind
from rocmimg.plan.lock import Resolution
from rocmimg.plan.packages import Workshop
from rocmimg.plan.resolver import additions, refuse_unwanted, unwanted_names
from rocmimg.plan.uv import NeedsMetadataError, NoSolutionError, Pin, Problem
from rocmimg.plan.wants import Wants
from rocmimg.policy import load_policy
from rocmimg.project.manifest import Metadata
from rocmimg.project.rules import by_name, changed, name_of, shown
from rocmimg.seal.constraints import is_valid
from rocmimg.system import process

MOST_SDISTS = 60
MOST_RETRIES = 40


@dataclass
class Solver:
    workshop: Workshop
    wants: Wants
    components: Sequence[Metadata]

    def __post_init__(self) -> None:
        self.rules, self.resolver = self.workshop.rules, self.workshop.resolver
        self.inventory = self.resolver.uv.inventory
        self.fixed = {name: version for name, (version, _) in (self.rules.provided or {}).items()}
        self.supplied = [
            *self.components,
            *(metadata for _, metadata in self.wants.direct.values()),
        ]
        self.previous = {
            package.name: package.version for package in self.resolver.preferred.packages
        }
        self.known: dict[tuple[str, str], Metadata] = {}

    def run(self) -> Resolution:
        recipe = self.rules.recipe
        missing = [
            name
            for name in map(name_of, self.wants.roots)
            if name not in self.fixed and name not in self.wants.never
        ]
        refuse_unwanted(
            dict.fromkeys(missing), lambda name: f"{recipe.name} -> {name}", recipe.allow_cuda
        )
        problem = self._problem()
        return self.resolver.remembered(
            "the recipe, the project's requirements or the base",
            problem,
            lambda: self._solve(problem),
        )

    def _problem(self) -> Problem:
        recipe, wants = self.rules.recipe, self.wants
        overrides = wants.overrides | by_name(recipe.override)
        own_pins: dict[str, SpecifierSet] = {}
        for requirement in (*wants.roots, *wants.constraints):
            own_pins[name_of(requirement)] = (
                own_pins.get(name_of(requirement), SpecifierSet()) & requirement.specifier
            )
        own_pins |= {
            name: SpecifierSet(f"=={metadata.version}")
            for name, (_, metadata) in wants.direct.items()
        }
        all_stubs = stubs.make_stubs(self.inventory, self.fixed, self.supplied, own_pins)
        exact = {
            stub.name: f"{stub.name}=={stub.version}"
            for stub in all_stubs
            if stub.name in {*self.fixed, *wants.direct}
        }

        # Protected packages are roots even if the project never names them, so that their requirements hold.
        extras = load_policy().protected.extras
        roots = [name + (f"[{','.join(extras[name])}]" if name in extras else "") for name in exact]
        return Problem(
            roots=sorted(
                {
                    *roots,
                    *(
                        shown(root)
                        for root in wants.roots
                        if is_valid(self.fixed.get(name_of(root), "0"))
                    ),
                }
            ),
            constraints=sorted({*exact.values(), *map(str, wants.constraints)}),
            overrides=sorted(
                exact.get(name) or shown(requirement) for name, requirement in overrides.items()
            ),
            excludes=sorted({*self.rules.dropped, *wants.never, *wants.local}),
            preferences=self.previous | {stub.name: stub.version for stub in all_stubs},
            stubs=all_stubs,
            leaves=sorted(
                {
                    *unwanted_names([*recipe.allow_cuda, *(stub.name for stub in all_stubs)]),
                    *self.rules.no_deps,
                }
            ),
            exclude_newer=self.resolver.cutoff,
        )

    def solve(self, problem: Problem) -> dict[str, Pin]:
        """Ask the base about each sdist that will not state its requirements, until uv has all that it needs."""
        for _ in range(MOST_SDISTS):
            try:
                return self.resolver.uv.solve(replace(problem, known=list(self.known.values())))
            except NeedsMetadataError as need:
                found = self.workshop.metadata(self.workshop.release(need.name, need.version))
                self.known[need.name, need.version] = replace(
                    found, name=need.name, version=need.version
                )
        names = ", ".join(sorted({name for name, _ in self.known}))
        raise RefusedError(
            f"gave up after reading {MOST_SDISTS} sdists (of {names})", "Pin them with `add`."
        )

    def _solve(self, problem: Problem) -> Resolution:
        self.workshop.fetcher.progress.step("Resolving")
        with process.thread_pool(1) as pool:
            unhindered = pool.submit(self._without_the_base, problem)
            pins = self._first_answer(problem)
            refuse_unwanted(
                additions(pins, problem),
                lambda name: self._chain(name, pins),
                self.rules.recipe.allow_cuda,
            )
            free = unhindered.result()
            if not isinstance(free, str):
                pins = self._caught_up(problem, pins, free)
            packages = pool.submit(self.resolver.locked, pins, problem)
            resolution = Explainer(self.workshop, self.wants, self.supplied, problem, pins).explain(
                free
            )
            return resolution.model_copy(update={"packages": packages.result()})

    def _first_answer(self, problem: Problem) -> dict[str, Pin]:
        try:
            pins = self.solve(problem)
        except NoSolutionError as error:
            raise self._refusal(str(error), problem) from error
        return self._steadied(problem, pins)

    def _steadied(self, problem: Problem, pins: dict[str, Pin]) -> dict[str, Pin]:
        """The base's version is the first choice. Where it has to move, it moves to where it did last time."""
        moved = {
            name: self.previous[name] for name in additions(pins, problem) if name in self.previous
        }
        if any(
            problem.preferences[name] != version != pins[name].version
            for name, version in moved.items()
        ):
            return self.solve(replace(problem, preferences={**problem.preferences, **moved}))
        return pins

    def _caught_up(
        self, problem: Problem, pins: dict[str, Pin], free: Mapping[str, Pin]
    ) -> dict[str, Pin]:
        """To keep one package of the base, uv will go back years in another. Only protected ones may cost that."""
        direct, floors = set(map(name_of, self.wants.roots)), list[str]()
        unwanted = set(unwanted_names(self.rules.recipe.allow_cuda))
        for name in sorted(
            behind(pins, problem, free), key=lambda name: (name not in direct, name)
        )[:MOST_RETRIES]:
            lagging = behind(pins, problem, free)
            if name not in lagging:
                continue
            floor = f"{name}>={free[name].version.partition('+')[0]}"
            attempt = replace(problem, constraints=[*problem.constraints, *floors, floor])
            try:
                found = self._steadied(attempt, self.solve(attempt))
            except (RefusedError, BuildError):  # it really is held back, which the plan will say
                continue
            if behind(found, problem, free) < lagging and unwanted.isdisjoint(
                additions(found, problem)
            ):
                pins = found
                floors.append(floor)
        return pins

    def _without_the_base(self, problem: Problem) -> Mapping[str, Pin] | str:
        """What would come from the index if the base suited everyone, or why that is unknown."""
        roots = [line for line in problem.roots if name_of(Requirement(line)) not in self.fixed]
        preferences = self.previous | self.resolver.preferred.newest
        leaves = [*problem.leaves, *unwanted_names(self.rules.recipe.allow_cuda)]
        free = replace(
            problem,
            leaves=sorted(set(leaves)),
            roots=roots,
            excludes=[*problem.excludes, *self.fixed],
            preferences=preferences,
        )
        why = ""
        # The second try is for a base with ordinary packages that the index does not have.
        for known in (
            [stub for stub in problem.stubs if stub.name in self.wants.direct],
            problem.stubs,
        ):
            try:
                pins = self.solve(replace(free, stubs=known)) if roots else {}
            except (RefusedError, BuildError, InputError) as error:
                why = str(error).splitlines()[0]
            else:
                return additions(pins, replace(free, stubs=known))
        return why

    def _chain(self, name: str, pins: Mapping[str, Pin]) -> str:
        """A shortest way from the project, or from a package of the base, to `name`."""
        direct, paths, seen = set(map(name_of, self.wants.roots)), [[name]], {name}
        for path in paths:
            if path[0] in direct or not pins[path[0]].via:
                steps = [
                    f"{step} {pins[step].version}".replace(stubs.LABEL, "") for step in path[:-1]
                ]
                return " -> ".join(
                    [self.rules.recipe.name if path[0] in direct else "the base", *steps, name]
                )
            paths += [[parent, *path] for parent in pins[path[0]].via if parent not in seen]
            seen.update(pins[path[0]].via)
        return name

    def _refusal(self, message: str, problem: Problem) -> RefusedError:
        """uv's own account of the conflict, and a recipe line that was tried and gets past it."""
        account = re.sub(
            r"^.*?cause: ", "", message.partition("\nhint:")[0], flags=re.DOTALL
        ).replace(stubs.LABEL, "")
        account = " ".join(account.split())
        named = list(dict.fromkeys(re.findall(r"[a-z0-9][a-z0-9-]*(?=[<>=!~\[{])", account)))
        python = self.inventory.markers["python_full_version"]
        text = f"nothing satisfies the requirements on this base (Python {python}):\n{account}"
        pinned = [
            name
            for name in named
            if name not in self.fixed
            and any(name_of(r) == name and r.specifier for r in self.wants.roots)
        ]
        attempts = [("add", name) for name in pinned[:3]]
        attempts += [("override", name) for name in named if name in self.fixed][:2]
        attempts += [
            ("override", name) for name in named if name not in self.fixed and name not in pinned
        ][-3:]
        ways = [way for key, name in attempts if (way := self._way_out(key, name, problem))]
        fallback = "Use the recipe's `add`, `override` or `drop`, or choose another base."
        return RefusedError(
            text, f"In the recipe, this resolves: {' or '.join(ways)}" if ways else fallback
        )

    def _way_out(self, key: str, name: str, problem: Problem) -> str | None:
        if key == "add":
            loosened = [
                str(changed(root, "") if name_of(root) == name else root)
                for root in map(Requirement, problem.roots)
            ]
            attempt = replace(problem, roots=loosened)
        else:
            attempt = replace(problem, overrides=[*problem.overrides, name])
        try:
            pin = self.solve(attempt).get(name)
        except (RefusedError, BuildError):
            return None
        if pin is None:
            return None
        return (
            f'{key} = ["{name}"]'
            if name in self.fixed
            else f'{key} = ["{name}=={pin.version.partition("+")[0]}"]'
        )
