"""Decides which of the origins that a recipe and a project may give a package counts."""

from __future__ import annotations

from pathlib import Path

from rocmimg.errors import InputError
from rocmimg.plan.context import Context
from rocmimg.plan.needs import ProjectNeeds
from rocmimg.project.findings import Action
from rocmimg.project.manifest import Manifest
from rocmimg.project.need import Need
from rocmimg.project.origins import Origin, Selection, declared_origin, origin_at
from rocmimg.project.workspace import Workspace, enclosing_workspace
from rocmimg.system.indexes import Index

_NAME_THE_WORKSPACE = (
    "Make the workspace's top the recipe's source `path`, and name the project in `subdirectory`."
)


class OriginFinder:
    """Knows the main project and its workspace. For a project that is a wheel there is neither."""

    def __init__(self, context: Context, needs: ProjectNeeds, main: Manifest | None) -> None:
        self._context = context
        self._needs = needs
        self._main = main
        self.workspace = Workspace.around(main, main.root) if main else None
        #: The workspace of the user's folder, if its top is outside the source.
        self._outer_workspace: Workspace | None = None
        #: The extras that are installed of each local project, by its folder.
        self.extras: dict[Path, set[str]] = {}
        source = context.recipe.source
        if self.workspace and self.workspace.top is main and source and source.path:
            self._outer_workspace = enclosing_workspace(Path(source.path, source.subdirectory))
        if self._outer_workspace:
            subject = "the uv workspace around the source"
            reason = f"its settings and its lock are not read. {_NAME_THE_WORKSPACE}"
            needs.note(Action.DROPPED, "tool.uv.workspace", subject, reason, warning=True)

    def origin_of(self, need: Need, manifest: Manifest | None) -> Origin | None:
        """Find where a requirement comes from. The recipe goes first, and then an override.

        `manifest` is where the requirement stands. The recipe's own use the main project's sources.
        """
        name = need.name
        manifest = manifest or self._main
        if forced := self._context.rules.forced.get(name):
            if forced.need.url:
                return origin_at(
                    forced.need.url, self._main.root if self._main else Path("/"), name
                )
            # A version in the recipe replaces an address, but is looked for on the same index.
            declared = self.declared_origin(name, manifest)
            return declared if isinstance(declared, Index) else None
        override = self._needs.overrides.get(name)
        if override and self.workspace:
            top = self.workspace.top
            if override.url:
                return origin_at(override.url, top.folder, name)
            if origin := self.declared_origin(name, top):
                return origin
        origin = self.declared_origin(name, manifest)
        if need.url and (origin is None or isinstance(origin, Index)):
            return origin_at(need.url, manifest.folder if manifest else Path("/"), name)
        return origin

    def declared_origin(self, name: str, manifest: Manifest | None) -> Origin | None:
        """Return the origin that a project's tool settings give a name, if they give one."""
        if manifest is None or self.workspace is None:
            return None
        recipe = self._context.recipe
        extras = {*self.extras.get(manifest.folder, ()), *recipe.extras}
        selection = Selection(self._context.markers, extras, recipe.groups)
        origin = declared_origin(name, manifest, self.workspace, selection)
        outer = self._outer_workspace
        if origin is None and outer and (name in outer.members or outer.top.uv_sources(name)):
            message = f"the origin of {name} is set by the uv workspace in {outer.top.folder}"
            raise InputError(f"{message}, which is outside the source", _NAME_THE_WORKSPACE)
        return origin
