"""What a project asks for, once its manifests are read and the rules are applied."""

from __future__ import annotations

from dataclasses import dataclass, field

from rocmimg.errors import InputError
from rocmimg.plan.packages import Package
from rocmimg.project.findings import Action, Finding
from rocmimg.project.indexes import ProjectIndexes
from rocmimg.project.metadata import Metadata
from rocmimg.project.need import Need
from rocmimg.project.origins import Origin
from rocmimg.project.pruned import Pruned
from rocmimg.project.tested import Tested


@dataclass(frozen=True)
class DirectPackage:
    """A dependency that is named by an address, rather than taken from the index."""

    package: Package
    metadata: Metadata


@dataclass
class ProjectNeeds:
    """The requirements of the project, its sub-packages and the recipe. Markers are applied."""

    #: What the resolver is asked to install.
    roots: list[Need] = field(default_factory=list)
    constraints: list[Need] = field(default_factory=list)
    build_constraints: list[Need] = field(default_factory=list)
    #: The project's own overrides.
    overrides: dict[str, Need] = field(default_factory=dict)
    #: Names that the project excludes, as with a [tool.uv] override that never applies.
    excluded_by_project: set[str] = field(default_factory=set)
    #: Requirements that the project states for other packages, in place of their own. An entry
    #: with an empty version is for every release.
    stated: list[Metadata] = field(default_factory=list)
    indexes: ProjectIndexes = field(default_factory=ProjectIndexes)
    tested: Tested | None = None
    #: Installed from the project's tree, editable: the project itself and its sub-packages.
    local: dict[str, Package] = field(default_factory=dict)
    direct: dict[str, DirectPackage] = field(default_factory=dict)
    #: Names that have an origin of their own, and that only another package may turn out to need.
    #: Nothing is fetched for them, and a fault in the origin is not raised, until that is so.
    waiting: dict[str, Origin | InputError] = field(default_factory=dict)
    #: The rewritten manifests, by path in the tree.
    pruned: dict[str, Pruned] = field(default_factory=dict)
    #: Other files of the tree that were read, such as wheels and the project's lock.
    files_read: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)

    @property
    def root_names(self) -> set[str]:
        """The names that are required directly."""
        return {root.name for root in self.roots}

    def note(
        self, action: Action, name: str, subject: str, reason: str, *, warning: bool = False
    ) -> None:
        """Add a row to the plan."""
        self.findings.append(Finding(action, name, subject, reason, warning))

    def stated_for(self, name: str, version: str | None) -> Metadata | None:
        """Return what the project states for this release, if anything."""
        entries = [entry for entry in self.stated if entry.name == name]
        for wanted in (version, ""):
            for entry in entries:
                if entry.version == wanted:
                    return entry
        return None
