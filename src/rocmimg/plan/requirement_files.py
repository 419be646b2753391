"""Decides which of a project's requirements files are read, and reports what is not."""

from __future__ import annotations

import os

from rocmimg.errors import InputError, RefusedError
from rocmimg.plan.needs import ProjectNeeds
from rocmimg.plan.routing import Router
from rocmimg.policy import load_policy
from rocmimg.project import layout
from rocmimg.project.findings import Action
from rocmimg.project.manifest import Manifest
from rocmimg.project.requirements_file import LineKind, RequirementsFile
from rocmimg.project.workspace import Workspace
from rocmimg.recipe.model import Recipe


def files_to_read(
    recipe: Recipe, main: Manifest, workspace: Workspace, origin: str
) -> list[str] | None:
    """Return the files that take the place of the declared dependencies, if any do."""
    if recipe.requirements is not None or main.installable:
        return recipe.requirements
    if main.needs_for(None):
        return None
    if (main.folder / "requirements.txt").is_file():
        return ["requirements.txt"]
    if main.is_static or recipe.groups:
        return None
    hint = "Name a Python project's folder, set `subdirectory`, or list files in `requirements`."
    if others := layout.requirements_files(main.folder):
        hint = f"List some of these in the recipe's `requirements`: {', '.join(others)}."
    elif workspace.member_folders:
        members = [
            os.path.relpath(folder, main.root.resolve()) for folder in workspace.member_folders
        ]
        hint = (
            f"Set the source's `subdirectory` to a member of the workspace: {', '.join(members)}."
        )
    raise InputError(f"{origin} has no [project] table, setup.py or requirements.txt", hint)


def report_unread_files(
    needs: ProjectNeeds, recipe: Recipe, main: Manifest, *, is_empty: bool
) -> None:
    """Name the files that are not read. If the project `is_empty` without them, refuse it."""
    files = layout.requirements_files(main.folder)
    top = main.root.resolve()
    unread = [
        name for name in files if os.path.relpath(main.folder / name, top) not in needs.pruned
    ]
    is_chosen = recipe.requirements is not None or recipe.add or recipe.no_deps
    if is_empty and files and not is_chosen:
        candidates = unread or files
        raise RefusedError(
            f"{recipe.name} declares no dependencies, and these files are not read: "
            + ", ".join(candidates),
            f'Name the right ones in the recipe, as in requirements = ["{candidates[0]}"], '
            "or set requirements = [] to install none.",
        )
    if unread:
        reason = "not read; the recipe's `requirements` takes files in place of the dependencies"
        warning = is_empty and recipe.requirements is None
        needs.note(Action.DROPPED, unread[0], ", ".join(unread), reason, warning=warning)


def follow_options(
    needs: ProjectNeeds, router: Router, file: RequirementsFile, manifest: Manifest
) -> None:
    """Use the indexes that a file names, and say why its other options have no effect."""
    unused = load_policy().projects.unused_pip_options
    for line in file.lines:
        if line.index:
            router.add_index(line.index, manifest)
        elif line.kind is LineKind.OPTION:
            is_serious = line.flag in ("--no-binary", "--no-index")
            subject = f"{line.flag} {line.value}".strip()
            needs.note(Action.DROPPED, line.flag, subject, unused[line.flag], warning=is_serious)
        elif line.has_options:
            subject = f"--hash and other options in {file.path.name}"
            reason = "the lock holds the index's hash of every file; builds get only variables"
            needs.note(Action.DROPPED, "--hash", subject, reason)
