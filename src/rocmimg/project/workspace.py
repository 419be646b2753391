"""Finds the uv workspace that a project is in, and its other members."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rocmimg.errors import InputError
from rocmimg.project.manifest import Manifest

_TABLE = ("tool", "uv", "workspace")


@dataclass(frozen=True)
class Workspace:
    """A project and those that share its settings. One that is in no workspace is its own top."""

    top: Manifest

    @classmethod
    def around(cls, project: Manifest, limit: Path) -> Workspace:
        """Find a project's workspace, looking no higher than the folder `limit`.

        As in uv, the nearest pyproject.toml above the project decides.
        """
        if "workspace" in project.pyproject.table("tool", "uv"):
            return cls(project)
        for folder in project.folder.parents:
            if not folder.is_relative_to(limit.resolve()):
                break
            if (folder / "pyproject.toml").is_file():
                candidate = cls(Manifest(folder, limit))
                if project.folder in candidate.member_folders:
                    return candidate
                if "project" in candidate.top.pyproject.contents:
                    break
        return cls(project)

    @cached_property
    def member_folders(self) -> list[Path]:
        """The folders that `members` names and `exclude` does not, and that hold a project."""
        folders = self._matching("members") - self._matching("exclude")
        return sorted(folder for folder in folders if (folder / "pyproject.toml").is_file())

    @cached_property
    def members(self) -> dict[str, Manifest]:
        """The members by name, the top one included if it is a project."""
        manifests = [Manifest(folder, self.top.root) for folder in self.member_folders]
        return {manifest.name: manifest for manifest in (self.top, *manifests) if manifest.name}

    def has(self, project: Manifest) -> bool:
        """Say whether a project is the top one or a member."""
        return project.folder == self.top.folder or project.folder in self.member_folders

    def _matching(self, key: str) -> set[Path]:
        folders: set[Path] = set()
        for pattern in self.top.pyproject.entries(*_TABLE, key):
            if not isinstance(pattern, str) or not pattern or Path(pattern).is_absolute():
                where = self.top.pyproject.where((*_TABLE, key))
                raise InputError(
                    f"{where} holds {pattern!r}", "Each entry must be a relative path."
                )
            if Path(pattern) == Path():
                continue
            folders.update(path.resolve() for path in self.top.folder.glob(pattern))
        return folders


def enclosing_workspace(folder: Path) -> Workspace | None:
    """Return the workspace that a user's folder is a member of, wherever its top is."""
    if not (folder / "pyproject.toml").is_file():
        return None
    anywhere = Path(folder.anchor)
    project = Manifest(folder, anywhere)
    try:
        workspace = Workspace.around(project, anywhere)
    except InputError:  # a file above the project that is no manifest is no workspace either
        return None
    return None if workspace.top is project else workspace
