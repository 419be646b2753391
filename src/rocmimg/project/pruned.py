"""A manifest after pruning."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rocmimg.project.findings import Action, Finding
from rocmimg.project.rules import RequirementRules

#: The keys and list positions that lead to a value in a TOML document.
Position = tuple[str | int, ...]


@dataclass(frozen=True)
class Change:
    """One change to a manifest."""

    #: The table or file where it was made.
    place: str
    finding: Finding
    #: False for a dependency, which concerns a plan only if its extra or group is chosen.
    always_matters: bool = False

    def to_json(self) -> dict[str, object]:
        """Return the change as `--json` prints it."""
        return {"place": self.place, **self.finding.to_json()}


@dataclass
class Pruned:
    """A manifest's new text, and how it differs from the old."""

    unedited: str
    changes: list[Change] = field(default_factory=list)
    #: For a TOML document, the new value at each position, or None to delete it.
    edits: list[tuple[Position, str | None]] = field(default_factory=list)

    @cached_property
    def text(self) -> str:
        """The new text.

        tomlkit is slow, so decisions are made on plain data, and it runs only when this is read.
        """
        if not self.edits:
            return self.unedited
        import tomlkit

        document = tomlkit.parse(self.unedited)
        # From the end, so that a deletion does not move the list positions that are still to come.
        for position, value in reversed(self.edits):
            container: Any = document
            for key in position[:-1]:
                container = container[key]
            if value is None:
                del container[position[-1]]
            else:
                container[position[-1]] = value
        return tomlkit.dumps(document)


def is_for_an_image(rules: RequirementRules) -> bool:
    """Say whether a manifest is pruned for an image, and must therefore lose its logins.

    What `rocmimg prune` writes is for the user's own installer, which needs them.
    """
    return rules.provided is not None


def logins_removed(file_name: str) -> Change:
    """Return the change that says that a file's logins were taken out."""
    reason = "they are used for fetching, and left out of the image's copy"
    finding = Finding(Action.DROPPED, f"logins in {file_name}", f"logins in {file_name}", reason)
    return Change(file_name, finding, always_matters=True)
