"""What a project asks for, once its manifests are read and the rules are applied."""

from __future__ import annotations

from dataclasses import dataclass, field

from rocmimg.plan.packages import Package
from rocmimg.project.findings import Finding
from rocmimg.project.metadata import Metadata
from rocmimg.project.need import Need
from rocmimg.project.prune import Pruned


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
    #: The project's own [tool.uv] overrides.
    overrides: dict[str, Need] = field(default_factory=dict)
    #: Names whose [tool.uv] override never applies, which is uv's way to drop a package.
    excluded_by_project: set[str] = field(default_factory=set)
    #: Installed from the project's tree, editable: the project itself and its sub-packages.
    local: dict[str, Package] = field(default_factory=dict)
    direct: dict[str, DirectPackage] = field(default_factory=dict)
    #: The rewritten manifests, by path in the tree.
    pruned: dict[str, Pruned] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def root_names(self) -> set[str]:
        """The names that are required directly."""
        return {root.name for root in self.roots}
