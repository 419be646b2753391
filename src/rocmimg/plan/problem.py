"""What the resolver is asked, and what it answers."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from rocmimg.project.indexes import ProjectIndexes
from rocmimg.project.metadata import Metadata
from rocmimg.sources.fetch import Download


@dataclass(frozen=True)
class Pin:
    """The version that the resolver chose for a package."""

    version: str
    #: The packages that require it; empty for a root alone.
    via: tuple[str, ...] = ()
    #: The address of the index that has it.
    index: str | None = None

    @property
    def public_version(self) -> str:
        """The version without a local label such as `+base`."""
        return self.version.partition("+")[0]


#: A solution, by package name.
Pins = Mapping[str, Pin]


@dataclass(frozen=True)
class Problem:
    """One question for the resolver. Requirements are text here, exactly as uv is given them."""

    roots: Sequence[str]
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    #: Names that are left out of the whole graph.
    excludes: Sequence[str] = ()
    #: Versions to keep where they fit.
    preferences: Mapping[str, str] = field(default_factory=dict)
    #: Packages that exist only as metadata: the base's, and those that the recipe supplies.
    stubs: Sequence[Metadata] = ()
    #: Names whose requirements are not followed.
    leaves: Sequence[str] = ()
    #: Requirements of sdists, as the base's Python read them.
    known: Sequence[Metadata] = ()
    exclude_newer: datetime.date | None = None
    #: An index that goes before the host's, and is exempt from the date.
    index: str | None = None
    wheels_only: bool = False
    indexes: ProjectIndexes = field(default_factory=ProjectIndexes)
    #: Requirements that the project states in place of a package's own.
    stated: Sequence[Metadata] = ()

    def additions(self, pins: Pins) -> dict[str, Pin]:
        """Return the part of a solution that must be installed, because no stub answered it."""
        stub_versions = {stub.name: stub.version for stub in self.stubs}
        return {name: pin for name, pin in pins.items() if stub_versions.get(name) != pin.version}

    def lagging(self, pins: Pins, others: Pins) -> set[str]:
        """Return the additions of a solution that are older than in another solution."""
        names = set()
        for name, pin in self.additions(pins).items():
            if name in others and Version(others[name].version) > Version(pin.version):
                names.add(name)
        return names


@dataclass(frozen=True)
class Release:
    """The files of one version of a package."""

    version: str
    #: Only those that suit the base.
    wheels: list[Download]
    #: One at most.
    sdists: list[Download]
    #: When its first file was uploaded, if the index says.
    uploaded: datetime.datetime | None = None
