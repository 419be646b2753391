"""Gathers what the project asks for: its dependencies and extras, those of its sub-packages, and the recipe's."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit, urlunsplit

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import ValidationError

from rocmimg.errors import InputError
from rocmimg.plan.packages import Package, Workshop, open_package, require_python
from rocmimg.probe.requirements import applies, parse_all
from rocmimg.project import requirements_file
from rocmimg.project.findings import DROPPED, KEPT, Finding
from rocmimg.project.manifest import Manifest, Metadata, require_extras
from rocmimg.project.prune import Pruned, prune_file, prune_lines
from rocmimg.project.rules import name_of, shown
from rocmimg.recipe.model import Source
from rocmimg.secrets import redact, without_credentials
from rocmimg.sources.tree import Tree
from rocmimg.system.textfiles import inside


@dataclass
class Wants:
    roots: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    #: The project's own [tool.uv] overrides, and those among them that never apply, which is uv's way to drop.
    overrides: dict[str, Requirement] = field(default_factory=dict)
    never: set[str] = field(default_factory=set)
    #: Installed from the project's tree, editable: the project itself and its sub-packages.
    local: dict[str, Package] = field(default_factory=dict)
    #: Named by an address.
    direct: dict[str, tuple[Package, Metadata]] = field(default_factory=dict)
    #: The rewritten manifests, by path in the tree.
    pruned: dict[str, Pruned] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


class Collector:
    def __init__(self, workshop: Workshop) -> None:
        self.workshop, self.rules, self.wants = workshop, workshop.rules, Wants()
        self.markers = workshop.resolver.uv.inventory.markers
        self._visited: set[tuple[Path, str | None]] = set()
        self._manifests: dict[str, Manifest] = {}
        self._metadata: dict[Path, Metadata] = {}

    def collect(self, payload: Tree | Path, subdirectory: str) -> Wants:
        recipe = self.rules.recipe
        if isinstance(payload, Path):
            self._wheel(open_package(payload), recipe.extras)
        else:
            self.tree = payload
            self._main_project(Manifest(payload.root / subdirectory, payload.root))
        for line in (*recipe.add, *recipe.no_deps):
            if name_of(requirement := Requirement(line)) not in self.wants.local:
                self._want(requirement, None, from_recipe=True)
        self.wants.findings = list(dict.fromkeys(self.wants.findings))
        return self.wants

    def _wheel(self, package: Package, extras: list[str]) -> None:
        assert package.static
        require_python(package.name, package.requires_python, self.markers)
        self.wants.local[package.name] = package
        require_extras(package.name, extras, package.static.extras)
        for requirement in parse_all(package.static.requires):
            self._want(requirement, None, extras)

    def _main_project(self, manifest: Manifest) -> None:
        files, fallback = self.rules.recipe.requirements, manifest.folder / "requirements.txt"
        if files is None and not manifest.installable:
            if not fallback.is_file():
                hint = "Name a Python project's folder, set `subdirectory`, or list files in `requirements`."
                raise InputError(
                    f"{self.tree.origin} has no [project] table, setup.py or requirements.txt", hint
                )
            files = [fallback.name]
        self._register(manifest, self.rules.recipe.name if files is not None else None)
        if files is not None:
            self._visited.add((manifest.folder, None))
            for file in files:
                self._read_file(manifest.folder / file, manifest)
        self._project(manifest, self.rules.recipe.extras)
        for group in self.rules.recipe.groups:
            for requirement in manifest.group(group):
                self._want(requirement, manifest)
        self._uv_settings(manifest)

    def _uv_settings(self, manifest: Manifest) -> None:
        for requirement in manifest.requirements("tool", "uv", "constraint-dependencies"):
            self._constrain(requirement)
        for requirement in manifest.requirements("tool", "uv", "override-dependencies"):
            name, verdict = name_of(requirement), self.rules.decide(requirement)
            if verdict.finding.action != KEPT or name in self.rules.forced:
                continue
            if applies(requirement, self.markers):
                self.wants.overrides[name] = _unconditional(requirement)
                self.wants.findings.append(
                    Finding(KEPT, name, shown(requirement), "the project's own [tool.uv] override")
                )
            else:
                self.wants.never.add(name)
        self.wants.never -= set(self.wants.overrides)
        reason = "the project's [tool.uv] override never applies here"
        self.wants.findings += [
            Finding(DROPPED, name, name, reason) for name in sorted(self.wants.never)
        ]

    def _register(self, manifest: Manifest, assumed_name: str | None = None) -> None:
        """Note a folder of the tree as something to prune and, if it can be, to install."""
        if any(known.folder == manifest.folder for known in self._manifests.values()):
            return
        if manifest.path.exists():
            pruned = self.wants.pruned[self._relative(manifest.path)] = prune_file(
                manifest.path, self.rules
            )
            self.wants.findings += [
                finding for place, finding in pruned.changes if place.startswith(("tool", "build"))
            ]
        if not manifest.installable:
            return
        package = open_package(self.tree, self._relative(manifest.folder))
        name = package.name or (
            canonicalize_name(assumed_name) if assumed_name else self._ask_backend(manifest).name
        )
        self.wants.local[name], self._manifests[name] = replace(package, name=name), manifest
        require_python(name, manifest.get(str, "project", "requires-python"), self.markers)

    def _ask_backend(self, manifest: Manifest) -> Metadata:
        if manifest.folder not in self._metadata:
            package = open_package(self.tree, self._relative(manifest.folder))
            metadata = self._metadata[manifest.folder] = self.workshop.metadata(
                package, f"metadata of {package.subdirectory}"
            )
            require_python(metadata.name, metadata.requires_python, self.markers)
            if (manifest.folder / "requirements.txt").is_file():  # setup.py most likely reads it
                self._read_file(manifest.folder / "requirements.txt", manifest, prune_only=True)
        return self._metadata[manifest.folder]

    def _project(self, manifest: Manifest, extras: Iterable[str]) -> None:
        for extra in (None, *map(canonicalize_name, sorted(extras))):
            if (manifest.folder, extra) in self._visited:
                continue
            self._visited.add((manifest.folder, extra))
            if manifest.is_static or not manifest.installable:
                require_extras(
                    manifest.name or "the project", [extra] if extra else [], list(manifest.extras)
                )
                needed = manifest.requirements(
                    *(manifest.extras[extra] if extra else ("project", "dependencies"))
                )
                for file in manifest.files_for(extra):
                    self._read_file(file, manifest)
            else:
                metadata = self._ask_backend(manifest)
                require_extras(metadata.name, [extra] if extra else [], metadata.extras)
                needed = [
                    need
                    for need in parse_all(metadata.requires)
                    if not (extra and applies(need, self.markers))
                ]
            for requirement in needed:
                self._want(requirement, manifest, [extra] if extra else [])

    def _read_file(self, path: Path, manifest: Manifest, prune_only: bool = False) -> None:
        for file, lines, constraining in requirements_file.walk(path, self.tree.root):
            pruned = self.wants.pruned[self._relative(file)] = prune_lines(
                lines, self._relative(file), self.rules
            )
            self.wants.findings += [
                finding for _, finding in pruned.changes if finding.name.startswith("-")
            ]
            for line in [] if prune_only else lines:
                if line.requirement and constraining:
                    self._constrain(line.requirement)
                elif line.requirement:
                    self._want(line.requirement, manifest)
                elif line.kind == "path":
                    location, extras = re.fullmatch(r"(.*?)(?:\[(.*)\])?", line.value).groups("")  # type: ignore[union-attr]
                    self._path(
                        manifest.folder / _file_path(location), re.findall(r"[\w.-]+", extras)
                    )

    def _constrain(self, requirement: Requirement) -> None:
        written = self.rules.decide(requirement).written
        if written and applies(written, self.markers) and not written.url:
            self.wants.constraints.append(Requirement(f"{name_of(written)}{written.specifier}"))

    def _want(
        self,
        requirement: Requirement,
        manifest: Manifest | None,
        extras: Iterable[str] = (),
        from_recipe: bool = False,
    ) -> None:
        name = name_of(requirement)
        if not applies(requirement, self.markers, list(extras)):
            return
        if name in self._manifests:
            self._project(self._manifests[name], requirement.extras)
            return
        verdict = self.rules.decide(requirement)
        if (
            not from_recipe
            or verdict.finding.action != KEPT
            or not any(name_of(root) == name for root in self.wants.roots)
        ):
            self.wants.findings.append(verdict.finding)
        if verdict.wanted is None:
            return
        wanted = _unconditional(verdict.wanted)
        source = _source_of(wanted.url) if wanted.url else None
        if (
            not source
            and manifest
            and verdict.finding.action != DROPPED
            and name not in self.rules.forced
        ):
            source = self._uv_source(name, manifest)
        if source and "path" in source:
            self._path(
                (manifest.folder if manifest else self.tree.root) / source["path"],
                wanted.extras,
                name,
            )
        elif source:
            self._direct(name, source, wanted.extras)
        else:
            self.wants.roots.append(wanted)

    def _uv_source(self, name: str, manifest: Manifest) -> dict[str, Any] | None:
        for entry in manifest.uv_sources(name):
            try:
                if "index" in entry or (
                    "marker" in entry and not Marker(entry["marker"]).evaluate(self.markers)
                ):
                    continue
            except InvalidMarker as error:
                raise InputError(
                    f"{manifest.path}: tool.uv.sources.{name} has a bad marker", "Correct it."
                ) from error
            if entry.get("workspace"):
                return {"path": self._workspace_member(name)}
            source = {
                key: entry[key] for key in ("git", "url", "path", "subdirectory") if key in entry
            }
            ref = entry.get("rev") or entry.get("tag") or entry.get("branch") or "HEAD"
            return source | ({"rev": ref, "submodules": True} if "git" in entry else {})
        return None

    def _workspace_member(self, name: str) -> Path:
        root = self.tree.root
        for pattern in Manifest(root, root).get(list, "tool", "uv", "workspace", "members"):
            for folder in sorted(root.glob(pattern)):
                if (folder / "pyproject.toml").is_file() and Manifest(folder, root).name == name:
                    return folder
        raise InputError(
            f"no member of the uv workspace is named {name}", "Correct [tool.uv.workspace]."
        )

    def _path(self, path: Path, extras: Iterable[str], name: str | None = None) -> None:
        path = inside(path, self.tree.root)
        if not path.is_file():
            manifest = Manifest(path, self.tree.root)
            if not manifest.installable:
                raise InputError(
                    f"{path} is not a Python project",
                    "Correct the path, or check out its submodule.",
                )
            self._register(manifest, name)
            self._project(manifest, extras)
            return
        name = name or self.workshop.metadata(open_package(path), f"metadata of {path.name}").name
        verdict = self.rules.decide(Requirement(name))
        if verdict.finding.action == DROPPED:
            self.wants.findings.append(replace(verdict.finding, subject=self._relative(path)))
        else:
            self._direct(name, {"path": str(path)}, extras)

    def _direct(self, name: str, table: dict[str, Any], extras: Iterable[str]) -> None:
        root = Requirement(name)
        root.extras = set(extras)
        self.wants.roots.append(root)
        if name in self.wants.direct:
            return
        address = redact(str(table.get("git") or table.get("url") or Path(table["path"]).name))
        try:
            source = Source.model_validate(table)
        except ValidationError as error:
            raise InputError(
                f"{name} cannot be taken from {address}: {error.errors()[0]['msg']}", "Correct it."
            ) from None
        package = replace(
            open_package(self.workshop.fetch(source, prefer_wheel=True), source.subdirectory),
            name=name,
        )
        metadata = self.workshop.metadata(package, name)
        if metadata.name != name:
            raise InputError(f"{address} holds {metadata.name}, not {name}", "Correct the address.")
        self.wants.direct[name] = (replace(package, version=metadata.version), metadata)
        self.wants.findings.append(
            Finding(KEPT, name, name, f"from {without_credentials(address)}")
        )
        for requirement in parse_all(metadata.requires):
            if requirement.url:
                self._want(requirement, None, root.extras)

    def _relative(self, path: Path) -> str:
        return str(path.parent.resolve().joinpath(path.name).relative_to(self.tree.root.resolve()))


def _unconditional(requirement: Requirement) -> Requirement:
    result = copy.copy(requirement)
    result.marker, result.name = None, name_of(requirement)
    return result


def _file_path(location: str) -> str:
    return (
        unquote(re.sub(r"^file:(//)?", "", location)) if location.startswith("file:") else location
    )


def _source_of(url: str) -> dict[str, Any]:
    """A PEP 508 address as a recipe would write it."""
    if url.startswith("file:") or "://" not in url:
        return {"path": _file_path(url)}
    parts = urlsplit(url.removeprefix("git+"))
    source: dict[str, Any] = {
        key: values[0]
        for key, values in parse_qs(parts.fragment).items()
        if key in ("subdirectory", "sha256")
    }
    if not url.startswith("git+"):
        return source | {"url": urlunsplit(parts._replace(fragment=""))}
    path, _, rev = parts.path.partition("@")
    return source | {
        "git": urlunsplit(parts._replace(path=path, fragment="")),
        "rev": rev or "HEAD",
        "submodules": True,
    }
