"""The Plan: everything that a build will do, decided and explained before anything is built."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from rocmimg.image.inventory import Inventory
from rocmimg.plan.components import PlannedComponent
from rocmimg.plan.lock import Lock
from rocmimg.plan.packages import Package
from rocmimg.plan.wants import Wants
from rocmimg.project import findings
from rocmimg.project.findings import Finding
from rocmimg.recipe.model import Recipe
from rocmimg.seal import constraints
from rocmimg.sources.tree import Tree

FORMAT = 1
WORKSPACE = "/workspace"


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    arch: str
    #: The base, before anything is taken out of it.
    inventory: Inventory
    lock: Lock
    #: The project's tree, or its wheel.
    source: Tree | Path
    wants: Wants
    components: list[PlannedComponent]
    #: Dependencies that have to be built, or that come from an address.
    from_source: list[Package]
    #: What is uninstalled from the base first.
    removed: list[str]
    #: Every package of the finished image, but for the project's own.
    versions: dict[str, str]
    protected: list[str]
    findings: list[Finding]
    #: Whether the index was consulted, rather than an earlier answer.
    is_fresh: bool

    @property
    def constraints(self) -> str:
        return constraints.constraints_text(self.versions, self.protected)

    @property
    def project_root(self) -> str:
        return f"{WORKSPACE}/{self.recipe.name}"

    @property
    def workdir(self) -> str:
        return str(
            PurePosixPath(
                self.project_root, self.recipe.source.subdirectory if self.recipe.source else ""
            )
        )

    @property
    def replaced_by_steps(self) -> list[str]:
        return replaced_by_steps(self.recipe)

    @property
    def warnings(self) -> list[str]:
        """The findings that the user should read."""
        return [
            f"{finding.subject}: {finding.reason}" for finding in self.findings if finding.warning
        ]

    def expand(self, text: str) -> str:
        """Fill in a recipe's placeholders. Any other braces are text."""
        values = {
            "arch": self.arch,
            "site-packages": self.inventory.site_packages,
            "workdir": self.workdir,
        }
        return re.sub(
            r"(?<!\$)\{(arch|site-packages|workdir)\}", lambda match: values[match[1]], text
        )

    def to_json(self) -> dict[str, Any]:
        rows = {
            action.replace("-", "_"): [asdict(row) for row in self.findings if row.action == action]
            for action in findings.ACTIONS
        }
        return {
            "format": FORMAT,
            "name": self.recipe.name,
            "arch": self.arch,
            "base": self.lock.base.model_dump(),
            "python": self.inventory.markers["python_full_version"],
            "protected": {name: self.versions[name] for name in self.protected},
            **rows,
            "manifest_changes": [
                {"file": file, "place": place, **asdict(change)}
                for file, pruned in self.wants.pruned.items()
                for place, change in pruned.changes
            ],
            "packages": {
                package.name: package.version for package in self.lock.resolution.packages
            },
        }


def replaced_by_steps(recipe: Recipe) -> list[str]:
    return sorted(
        {
            name
            for steps in (recipe.shell, recipe.patches)
            for step in steps
            for name in step.replaces
        }
    )
