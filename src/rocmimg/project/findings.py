"""A decision, with its reason."""

from __future__ import annotations

from dataclasses import dataclass

KEPT = "kept"
DROPPED = "dropped"
OVERRIDDEN = "overridden"
#: Another package's requirement that no longer holds.
OVERRULED = "overruled"
#: A package of the base that moves or goes.
CHANGED = "changed"
HELD_BACK = "held-back"
ADDED = "added"
BUILT = "built"
#: A requirement that the base already breaks.
INHERITED = "inherited"
ACTIONS = (DROPPED, OVERRIDDEN, OVERRULED, CHANGED, HELD_BACK, BUILT, KEPT, ADDED, INHERITED)
#: The reason for keeping a requirement, until the resolver has a better one.
NO_OBJECTION = "nothing speaks against it"


@dataclass(frozen=True)
class Finding:
    action: str
    name: str
    #: The requirement or version concerned.
    subject: str
    reason: str
    warning: bool = False
