"""Gathers what the project asks for, following its extras, sub-packages and addresses."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name
from pydantic import ValidationError

from rocmimg.errors import InputError
from rocmimg.plan.backends import metadata_of
from rocmimg.plan.context import Context
from rocmimg.plan.needs import DirectPackage, ProjectNeeds
from rocmimg.plan.packages import Package, open_package, require_python
from rocmimg.plan.releases import fetch_source
from rocmimg.project.findings import Action, Finding
from rocmimg.project.manifest import Manifest
from rocmimg.project.metadata import Metadata, require_extras
from rocmimg.project.need import Need
from rocmimg.project.origins import local_path, source_in_manifest, source_of_address
from rocmimg.project.prune import Pruned, prune_file, prune_lines
from rocmimg.project.requirements_file import LineKind, RequirementsFile, read_with_includes
from rocmimg.project.tables import Table
from rocmimg.recipe.model import Source
from rocmimg.secrets import redact, without_credentials
from rocmimg.sources.tree import Tree
from rocmimg.system.textfiles import inside


def collect_needs(context: Context, project: Tree | Path) -> ProjectNeeds:
    """Read the project's tree or wheel, and then the recipe's own requirements."""
    collector = _Collector(context, project)
    recipe = context.recipe
    assert recipe.source
    if isinstance(project, Path):
        collector.add_wheel(open_package(project))
    else:
        collector.add_main_project(
            Manifest(project.root / recipe.source.subdirectory, project.root)
        )
    needs = collector.needs
    for line in (*recipe.add, *recipe.no_deps):
        need = Need.parse(line)
        if need.name not in needs.local:
            collector.add_need(need, None, from_recipe=True)
    needs.findings = list(dict.fromkeys(needs.findings))
    return needs


class _Collector:
    """Walks from the main project to everything that it names, and fills in `needs`."""

    def __init__(self, context: Context, project: Tree | Path) -> None:
        self.needs = ProjectNeeds()
        self._context = context
        self._recipe = context.recipe
        self._rules = context.rules
        self._markers = context.markers
        self._project = project
        #: Each folder with each extra of it that is done. None stands for its plain dependencies.
        self._visited: set[tuple[Path, str | None]] = set()
        self._local_manifests: dict[str, Manifest] = {}
        self._backend_answers: dict[Path, Metadata] = {}

    @property
    def _tree(self) -> Tree:
        if not isinstance(self._project, Tree):
            message = "a path cannot be a requirement when the source is a wheel"
            raise InputError(message, "Give it as a component with `path`.")
        return self._project

    def add_wheel(self, package: Package) -> None:
        """Add a project that is already built."""
        assert package.static
        require_python(package.name, package.requires_python, self._markers)
        self.needs.local[package.name] = package
        require_extras(package.name, self._recipe.extras, package.static.extras)
        for need in package.static.needs:
            self.add_need(need, None, self._recipe.extras)

    def add_main_project(self, manifest: Manifest) -> None:
        """Add the project that the recipe names, with the recipe's extras and groups."""
        files = self._requirements_files(manifest)
        if files is None:
            self._register(manifest)
        else:
            self._register(manifest, assumed_name=self._recipe.name)
            self._visited.add((manifest.folder, None))
            for file in files:
                self._add_file(manifest.folder / file, manifest)
        self._add_project(manifest, self._recipe.extras)
        for group in self._recipe.groups:
            for need in manifest.group(group):
                self.add_need(need, manifest)
        for need in manifest.needs("tool", "uv", "constraint-dependencies"):
            self._add_constraint(need)
        self._add_overrides(manifest.needs("tool", "uv", "override-dependencies"))

    def _requirements_files(self, manifest: Manifest) -> list[str] | None:
        """Return the files that take the place of the declared dependencies, if any do."""
        if self._recipe.requirements is not None or manifest.installable:
            return self._recipe.requirements
        if not (manifest.folder / "requirements.txt").is_file():
            raise InputError(
                f"{self._tree.origin} has no [project] table, setup.py or requirements.txt",
                "Name a Python project's folder, set `subdirectory`, "
                "or list files in `requirements`.",
            )
        return ["requirements.txt"]

    def _add_overrides(self, overrides: list[Need]) -> None:
        not_applying = set()
        for need in overrides:
            is_kept = self._rules.decide(need).finding.action is Action.KEPT
            if not is_kept or need.name in self._rules.forced:
                continue
            if need.applies(self._markers):
                self.needs.overrides[need.name] = need.unconditional()
                self._note(Action.KEPT, need, "the project's own [tool.uv] override")
            else:
                not_applying.add(need.name)
        self.needs.excluded_by_project = not_applying.difference(self.needs.overrides)
        for name in sorted(self.needs.excluded_by_project):
            reason = "the project's [tool.uv] override never applies here"
            self._note(Action.DROPPED, Need(name), reason)

    def _register(self, manifest: Manifest, assumed_name: str | None = None) -> None:
        """Note a folder of the tree as something to prune and, if it can be, to install."""
        if any(known.folder == manifest.folder for known in self._local_manifests.values()):
            return
        if manifest.path.exists():
            self._keep_pruned(manifest.path, prune_file(manifest.path, self._rules))
        if not manifest.installable:
            return
        package = open_package(self._tree, self._relative(manifest.folder))
        name = package.name or assumed_name or self._ask_backend(manifest).name
        name = canonicalize_name(name)
        self.needs.local[name] = replace(package, name=name)
        self._local_manifests[name] = manifest
        require_python(name, manifest.requires_python, self._markers)

    def _keep_pruned(self, path: Path, pruned: Pruned) -> None:
        self.needs.pruned[self._relative(path)] = pruned
        for change in pruned.changes:
            if change.always_matters:
                self.needs.findings.append(change.finding)

    def _ask_backend(self, manifest: Manifest) -> Metadata:
        if manifest.folder not in self._backend_answers:
            package = open_package(self._tree, self._relative(manifest.folder))
            metadata = metadata_of(self._context, package, f"metadata of {package.subdirectory}")
            self._backend_answers[manifest.folder] = metadata
            require_python(metadata.name, metadata.requires_python, self._markers)
            requirements = manifest.folder / "requirements.txt"
            if requirements.is_file():  # setup.py most likely reads it
                self._prune_with_includes(requirements)
        return self._backend_answers[manifest.folder]

    def _add_project(self, manifest: Manifest, extras: Iterable[str]) -> None:
        """Add a local project's dependencies, and those of these extras."""
        for extra in (None, *map(canonicalize_name, sorted(extras))):
            if (manifest.folder, extra) in self._visited:
                continue
            self._visited.add((manifest.folder, extra))
            chosen = [extra] if extra else []
            if manifest.is_static or not manifest.installable:
                require_extras(manifest.name or "the project", chosen, manifest.extras)
                needs = manifest.needs_for(extra)
                for file in manifest.files_for(extra):
                    self._add_file(file, manifest)
            else:
                metadata = self._ask_backend(manifest)
                require_extras(metadata.name, chosen, metadata.extras)
                needs = metadata.needs
                if extra:  # those that apply without it are already there
                    needs = [need for need in needs if not need.applies(self._markers)]
            for need in needs:
                self.add_need(need, manifest, chosen)

    def _prune_with_includes(self, path: Path) -> list[RequirementsFile]:
        files = read_with_includes(path, self._tree.root)
        for file in files:
            pruned = prune_lines(file.lines, self._relative(file.path), self._rules)
            self._keep_pruned(file.path, pruned)
        return files

    def _add_file(self, path: Path, manifest: Manifest) -> None:
        for file in self._prune_with_includes(path):
            for line in file.lines:
                if line.need and file.is_constraints:
                    self._add_constraint(line.need)
                elif line.need:
                    self.add_need(line.need, manifest)
                elif line.kind is LineKind.PATH:
                    location, extras = _split_extras(line.value)
                    self._add_path(manifest.folder / local_path(location), extras)

    def _add_constraint(self, need: Need) -> None:
        written = self._rules.decide(need).written
        if written and written.applies(self._markers) and not written.url:
            self.needs.constraints.append(Need(written.name, specifier=written.specifier))

    def add_need(
        self,
        need: Need,
        manifest: Manifest | None,
        extras: Sequence[str] = (),
        from_recipe: bool = False,
    ) -> None:
        """Add one requirement. `manifest` is where it stands, and `extras` are for its marker."""
        if not need.applies(self._markers, extras):
            return
        if need.name in self._local_manifests:
            self._add_project(self._local_manifests[need.name], need.extras)
            return
        verdict = self._rules.decide(need)
        action = verdict.finding.action
        is_repeat = from_recipe and action is Action.KEPT and need.name in self.needs.root_names
        if not is_repeat:
            self.needs.findings.append(verdict.finding)
        if verdict.wanted is None:
            return

        wanted = verdict.wanted.unconditional()
        source = None
        if wanted.url:
            source = source_of_address(wanted.url)
        elif manifest and action is not Action.DROPPED and need.name not in self._rules.forced:
            source = source_in_manifest(manifest, need.name, self._markers)

        if not source:
            self.needs.roots.append(wanted)
        elif "path" in source:
            folder = manifest.folder if manifest else self._tree.root
            self._add_path(folder / source["path"], wanted.extras, need.name)
        else:
            self._add_direct(need.name, source, wanted.extras)

    def _add_path(self, path: Path, extras: Iterable[str], name: str | None = None) -> None:
        """Add a sub-package, or a wheel or archive in the tree."""
        path = inside(path, self._tree.root)
        if not path.is_file():
            manifest = Manifest(path, self._tree.root)
            if not manifest.installable:
                hint = "Correct the path, or check out its submodule."
                raise InputError(f"{path} is not a Python project", hint)
            self._register(manifest, name)
            self._add_project(manifest, extras)
            return
        if name is None:
            name = metadata_of(self._context, open_package(path), f"metadata of {path.name}").name
        finding = self._rules.decide(Need(name)).finding
        if finding.action is Action.DROPPED:
            self.needs.findings.append(replace(finding, subject=self._relative(path)))
        else:
            self._add_direct(name, {"path": str(path)}, extras)

    def _add_direct(self, name: str, table: Table, extras: Iterable[str]) -> None:
        """Add a package from the address in `table`, and those that it names by address."""
        root = Need(name).with_extras(extras)
        self.needs.roots.append(root)
        if name in self.needs.direct:
            return
        address = redact(str(table.get("git") or table.get("url") or Path(table["path"]).name))
        try:
            source = Source.model_validate(table)
        except ValidationError as error:
            message = f"{name} cannot be taken from {address}: {error.errors()[0]['msg']}"
            raise InputError(message, "Correct it.") from None
        payload = fetch_source(self._context, source, prefer_wheel=True)
        package = replace(open_package(payload, source.subdirectory), name=name)
        metadata = metadata_of(self._context, package, name)
        if metadata.name != name:
            raise InputError(f"{address} holds {metadata.name}, not {name}", "Correct the address.")
        package = replace(package, version=metadata.version)
        self.needs.direct[name] = DirectPackage(package, metadata)
        self._note(Action.KEPT, Need(name), f"from {without_credentials(address)}")
        for need in metadata.needs:
            if need.url:
                self.add_need(need, None, root.extras)

    def _note(self, action: Action, need: Need, reason: str) -> None:
        self.needs.findings.append(Finding(action, need.name, need.label, reason))

    def _relative(self, path: Path) -> str:
        """A link keeps its own name, since that is where the image will have the file."""
        unlinked = path.parent.resolve() / path.name
        return str(unlinked.relative_to(self._tree.root.resolve()))


def _split_extras(text: str) -> tuple[str, list[str]]:
    """Split `./folder[a,b]` into the path and the extras."""
    if match := re.fullmatch(r"(.*?)\[(.*)\]", text):
        return match[1], re.findall(r"[\w.-]+", match[2])
    return text, []
