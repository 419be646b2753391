"""Renders the Dockerfile and gathers its context. Plain `docker build` builds the result."""

from __future__ import annotations

import json
import platform
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from rocmimg.errors import InputError
from rocmimg.image import labels
from rocmimg.image.base import Base
from rocmimg.image.inventory import BASE_FINGERPRINTS
from rocmimg.plan.lock import Resolution
from rocmimg.plan.model import Plan
from rocmimg.plan.uv import Uv
from rocmimg.probe.checks.runner import EXPECTED
from rocmimg.probe.seal import IMAGE_STATE
from rocmimg.render import expectations
from rocmimg.render.context import Files, digest_of, under
from rocmimg.render.steps import Step, Steps
from rocmimg.seal.files import make_seal, unset_hook
from rocmimg.system import storage
from rocmimg.system.probe_runner import probe_files
from rocmimg.system.resources import TEMPLATES
from rocmimg.system.textfiles import read_text

MARKER = "# Rendered by rocmimg:"
FOLDERS = ("installer", "steps", "stack-checks", "state", "project")


@dataclass
class _Stages:
    """Lets the template chain stages without knowing which of them a recipe needs."""

    current: str = "base"
    marked: dict[str, str] = field(default_factory=dict)

    def next(self, name: str) -> str:
        line, self.current = f"FROM {self.current} AS {name}", name
        return line

    def mark(self, label: str) -> None:
        self.marked[label] = self.current


def require_safe_output(folder: Path, sources: Iterable[Path]) -> None:
    """Refuse to render into a folder where that could delete a file of the user's."""
    hint = "Give -o a new or empty folder."
    for source in sources:
        if source.resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"{folder} holds the source {source}, which rendering could overwrite", hint
            )
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    # The Dockerfile alone proves nothing: it may have been copied beside someone's own `project` or `state`.
    dockerfile = folder / "Dockerfile"
    has_our_dockerfile = dockerfile.is_file() and dockerfile.read_bytes().startswith(
        MARKER.encode()
    )
    if not has_our_dockerfile or not all((folder / name).is_dir() for name in FOLDERS):
        raise InputError(f"{folder} is not empty, and rocmimg did not write it", hint)


def quoted(text: str) -> str:
    """One word of a Dockerfile, in which nothing is expanded."""
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise InputError(
            f"a Dockerfile cannot hold the control character in {text!r}", "Remove it."
        )
    return '"' + re.sub(r'([\\"$])', r"\\\1", text) + '"'


def pairs(values: Mapping[str, str]) -> str:
    """For one ENV or LABEL. Podman commits an image for every instruction, so fewer are faster."""
    return " \\\n    ".join(f"{name}={quoted(value)}" for name, value in values.items())


def _template(name: str, override: str | None, /, **values: Any) -> bytes:
    import jinja2  # `plan` and `lock` do without it

    own = (
        {"recipe": '{% extends "Dockerfile.j2" %}' + read_text(Path(override))} if override else {}
    )
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.DictLoader(own), jinja2.FileSystemLoader(TEMPLATES)]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        extensions=["jinja2.ext.do"],
    )
    environment.filters |= {"quoted": quoted, "pairs": pairs, "json": json.dumps}
    try:
        template = environment.get_template("recipe" if override else name)
        blocks = environment.get_template(name).blocks
        if unknown := sorted(set(template.blocks) - set(blocks)) or (
            override and not template.blocks
        ):
            raise InputError(
                f"{override} replaces no block of the template: {unknown}",
                f"The blocks are {', '.join(blocks)}.",
            )
        return template.render(stages=_Stages(), **values).encode()
    except jinja2.TemplateError as error:
        if not override:
            raise
        raise InputError(f"{override}: {error}", "Correct the template.") from error


def _installer(uv: Uv) -> tuple[Files, str]:
    """The probe's steps and a uv for the base, and their hash. They are mounted, and never stay in the image."""
    version, program = metadata.version("uv"), Path(find_uv_bin())
    if (platform.system(), platform.machine()) != (
        "Linux",
        uv.inventory.markers["platform_machine"],
    ):
        key = storage.digest(version, uv.target)
        program = (
            storage.cached_folder(
                "installers", key, lambda folder: uv.install_into(folder, [f"uv=={version}"])
            )
            / "bin/uv"
        )
    probe = probe_files(checks=False)
    return {**probe, "uv": program.resolve()}, storage.digest(version, probe)


def _torch_step(torch: Resolution | None, python: str, installer: str) -> Step | None:
    return (
        Step("torch", "Installing torch", python, installer).install(torch.packages)
        if torch
        else None
    )


def _gather(dockerfile: bytes, installer: Files, steps: list[Step]) -> Files:
    files: Files = {"Dockerfile": dockerfile, **under("installer", installer)}
    for step in steps:
        files |= under(f"steps/{step.stage}", step.files)
    return files


def render_torch_base(base: Base, torch: Resolution, uv: Uv) -> Files:
    installer, digest = _installer(uv)
    step = _torch_step(torch, uv.inventory.python, digest)
    assert step
    return _gather(
        _template("parts/base.j2", None, base=base.pinned, user=base.user, torch=step),
        installer,
        [step],
    )


def render(plan: Plan, base: Base, uv: Uv, image_labels: Mapping[str, str]) -> Files:
    inventory, notice = plan.inventory, base.image.labels.get(labels.NOTICE)
    # What only a shell step installs has no version to pin, but must not be denied.
    seal = make_seal(
        inventory,
        dict.fromkeys(plan.recipe.replaced_by_steps, "unknown") | plan.versions,
        plan.protected,
        IMAGE_STATE,
    )
    launcher = f'#!/bin/sh\nexec {shlex.quote(inventory.python)} {IMAGE_STATE}/probe check "$@"\n'
    written = seal.files | {"/usr/local/bin/rocmimg-check": launcher}
    if unset := {
        name: base.image.env[name] for name in plan.recipe.unset if name in base.image.env
    }:
        written[f"{inventory.site_packages}/rocmimg-unset.pth"] = unset_hook(unset)

    installer, installer_digest = _installer(uv)
    steps = Steps(plan, installer_digest, written, labels.FORMAT in base.image.labels)
    torch = _torch_step(plan.lock.torch, inventory.python, installer_digest)
    probe = under("probe", probe_files(checks=True))
    stack_checks = probe | {
        EXPECTED: expectations.stored(expectations.for_stack_checks(plan, notice), inventory)
    }
    state: Files = {
        **probe,
        EXPECTED: expectations.stored(expectations.for_image(plan, notice, seal), inventory),
        BASE_FINGERPRINTS: inventory.fingerprints_of(set(plan.protected).difference(plan.removed)),
        "lock.json": plan.lock.dumps().encode(),
    }
    dockerfile = _template(
        "Dockerfile.j2",
        plan.recipe.template,
        marker=MARKER,
        name=plan.recipe.name,
        arch=plan.arch,
        base=base.pinned,
        user=base.user,
        python=inventory.python,
        torch=torch,
        steps=steps,
        env=_image_env(plan, base),
        stack_checks=digest_of(stack_checks)[:16],
        state=str(IMAGE_STATE),
        reports="/tmp/rocmimg-reports",
        project_root=plan.project_root,
        workdir=plan.workdir,
        labels=image_labels,
    )
    files = _gather(dockerfile, installer, [*filter(None, [torch]), *steps])
    return (
        files
        | under("stack-checks", stack_checks)
        | under("state", state)
        | under("project", _project_files(plan))
    )


def _project_files(plan: Plan) -> Files:
    if isinstance(plan.source, Path):
        return {plan.source.name: plan.source}
    files: Files = {name: plan.source.root / name for name in plan.source.files}
    return files | {name: pruned.text.encode() for name, pruned in plan.needs.pruned.items()}


def _image_env(plan: Plan, base: Base) -> dict[str, str]:
    # `uv run --active` looks for the image's Python here.
    env = {"VIRTUAL_ENV": plan.inventory.prefix, "PYTORCH_ROCM_ARCH": plan.arch}
    env |= {name: plan.expand(value) for name, value in plan.recipe.env.items()}
    if plan.recipe.pythonpath:
        inherited = env.get("PYTHONPATH", base.image.env.get("PYTHONPATH"))
        env["PYTHONPATH"] = ":".join(
            filter(None, (*map(plan.expand, plan.recipe.pythonpath), inherited))
        )
    return env
