"""What every part of the planner works with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from rocmimg.image.inventory import Inventory
from rocmimg.plan.answers import Answers
from rocmimg.plan.backend_answers import BackendAnswers
from rocmimg.plan.lock import Resolution
from rocmimg.plan.stubs import with_aliases
from rocmimg.plan.uv import Uv
from rocmimg.progress import Progress
from rocmimg.project.indexes import ProjectIndexes
from rocmimg.project.need import Need
from rocmimg.project.rules import Provided, RequirementRules, Supplier
from rocmimg.recipe.model import Recipe
from rocmimg.sources.fetch import Fetcher
from rocmimg.system.probe_runner import Environment


@dataclass(frozen=True)
class Context:
    """One run of `make_plan`: its inputs, and the helpers that note what goes into the lock."""

    recipe: Recipe
    arch: str
    #: The base, less what the recipe takes out of it.
    inventory: Inventory
    #: Where build backends run: the base, whose Python and torch they may import.
    environment: Environment
    progress: Progress
    uv: Uv
    answers: Answers
    fetcher: Fetcher
    backend_answers: BackendAnswers
    #: The version of each component, once the components are planned.
    component_versions: Mapping[str, str] = field(default_factory=dict)
    #: The build requirements that the lock will hold.
    builds: dict[str, Resolution] = field(default_factory=dict)
    #: The wheels among them that the host fetched, by hash.
    tool_files: dict[str, Path] = field(default_factory=dict)
    indexes: ProjectIndexes = field(default_factory=ProjectIndexes)
    build_constraints: Sequence[Need] = ()

    def for_project(self, indexes: ProjectIndexes, build_constraints: Sequence[Need]) -> Context:
        """Return the context with a project's own settings. Components do without those."""
        return replace(self, indexes=indexes, build_constraints=build_constraints)

    def for_an_attempt(self) -> Context:
        """Return a context whose notes for the lock can be thrown away with it."""
        fetcher = replace(self.fetcher, pins=dict(self.fetcher.pins))
        return replace(self, fetcher=fetcher, builds=dict(self.builds))

    @property
    def markers(self) -> Mapping[str, str]:
        """The values of environment markers in the base."""
        return self.inventory.markers

    @cached_property
    def rules(self) -> RequirementRules:
        """The rules for requirements, given what the base and the components provide."""
        in_base = self.inventory.versions
        versions = {name: in_base[name] for name in self.inventory.protected(self.recipe.keep)}
        versions.update(self.component_versions)
        provided = {}
        for name, version in with_aliases(versions).items():
            is_built = name in self.component_versions
            provided[name] = Provided(version, Supplier.COMPONENT if is_built else Supplier.BASE)
        return RequirementRules(self.recipe, provided, self.markers, self.inventory.hip)
