"""Finds the installed distributions and their files: wheels, editables, eggs and the operating system's."""

from __future__ import annotations

import csv
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from urllib.parse import unquote, urlsplit

from .vocabulary import InstallKind

NEVER_WALKED = {"__pycache__", ".git"}


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def walk(root: str) -> Iterator[str]:
    if os.path.isfile(root):
        yield root
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in NEVER_WALKED]
        yield from (os.path.join(folder, name) for name in names)


@dataclass
class Dist:
    name: str
    version: str
    #: The entry of sys.path where it was found.
    location: str
    #: Its .dist-info, .egg-info or EGG-INFO.
    info: str
    source: metadata.Distribution

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def requires(self) -> list[str]:
        return self.source.requires or []

    @cached_property
    def checkout(self) -> str | None:
        """The source folder of an editable."""
        try:
            origin = json.loads(self.source.read_text("direct_url.json") or "{}")
        except ValueError:
            origin = {}
        if origin.get("dir_info", {}).get("editable"):
            return unquote(urlsplit(origin["url"]).path)
        in_site = os.path.basename(self.location) in ("site-packages", "dist-packages")
        return self.location if self.info.endswith(".egg-info") and not in_site else None

    @cached_property
    def kind(self) -> InstallKind:
        if self.location.endswith(".egg"):
            return InstallKind.EGG
        if self.checkout:
            return InstallKind.EDITABLE
        return (
            InstallKind.WHEEL
            if os.path.exists(os.path.join(self.info, "RECORD"))
            else InstallKind.SYSTEM
        )

    def recorded(self) -> list[str]:
        """The paths that its RECORD claims, whether or not they exist."""
        rows = csv.reader((self.source.read_text("RECORD") or "").splitlines())
        return [os.path.normpath(os.path.join(self.location, row[0])) for row in rows if row]

    def files(self) -> set[str]:
        """Its own paths. Without a RECORD, those of the modules that it says it provides."""
        if self.kind is InstallKind.EGG:
            return set(walk(self.location))
        if self.kind is InstallKind.SYSTEM:
            modules = (
                self.source.read_text("top_level.txt") or self.name.replace("-", "_")
            ).split()
            roots = [
                os.path.join(self.location, name + suffix)
                for name in modules
                for suffix in ("", ".py")
            ]
            return {path for root in (self.info, *roots) for path in walk(root)}
        return {*self.recorded(), *(walk(self.checkout) if self.checkout else ())}

    def footprint(self) -> set[str]:
        """Its files, and whatever else lies inside its packages."""
        paths = self.files()
        if self.kind is InstallKind.WHEEL:
            inits = (os.path.dirname(path) for path in paths if path.endswith("/__init__.py"))
            for package in [folder for folder in inits if os.path.dirname(folder) == self.location]:
                paths.update(walk(package))
        return paths


def every_dist() -> list[Dist]:
    """In import order, with those that an earlier one of the same name hides."""
    found = []
    entries = {os.path.realpath(entry): entry for entry in reversed(sys.path) if entry}
    for entry in dict.fromkeys(entry for entry in sys.path if entry in entries.values()):
        for source in sorted(metadata.distributions(path=[entry]), key=_info_path):
            fields = headers(source)
            if "name" in fields and "version" in fields:
                location = os.path.normpath(entry)
                found.append(
                    Dist(
                        canonical(fields["name"]),
                        fields["version"],
                        location,
                        _info_path(source),
                        source,
                    )
                )
    return found


def installed() -> dict[str, Dist]:
    """The distribution that wins for each name."""
    winners: dict[str, Dist] = {}
    for dist in every_dist():
        winners.setdefault(dist.name, dist)
    return winners


def headers(source: metadata.Distribution) -> dict[str, str]:
    """The first line of each field, by lower-case name. Every check needs these, and `source.metadata` is slow."""
    text = (
        source.read_text("METADATA") or source.read_text("PKG-INFO") or source.read_text("") or ""
    )
    fields = re.findall(r"(?m)^([\w-]+):(.+)", text.partition("\n\n")[0])
    return {name.lower(): value.strip() for name, value in reversed(fields)}


def _info_path(source: metadata.Distribution) -> str:
    return os.path.normpath(str(getattr(source, "_path", "")))
