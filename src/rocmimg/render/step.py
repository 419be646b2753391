"""One step of the Dockerfile: a list of actions for the probe, and the files that they read."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from rocmimg.plan.lock import LockedPackage
from rocmimg.policy import load_policy
from rocmimg.render.context import Files, digest_of
from rocmimg.system import storage


@dataclass
class Step:
    """One RUN instruction, in a stage of its own."""

    stage: str
    title: str
    python: str
    #: A hash of the installer and of the side stages that it takes from.
    upstream: str
    env: Mapping[str, str] = field(default_factory=dict)
    #: Protected packages to watch, so that a step that harms one is named.
    watch: Iterable[str] = ()
    actions: list[dict[str, object]] = field(default_factory=list)
    inputs: Files = field(default_factory=dict)
    #: The stage and the path of each folder that is mounted.
    mounts: list[tuple[str, str]] = field(default_factory=list)
    #: Likewise for those that are copied in first.
    copies: list[tuple[str, str]] = field(default_factory=list)

    def do(self, action: str, **arguments: object) -> None:
        """Add an action. probe/steps.py has a method of that name, which takes these arguments."""
        self.actions.append({"do": action, "with": arguments})

    def install(
        self,
        packages: Iterable[LockedPackage],
        file: str = "requirements.txt",
        target: str | None = None,
    ) -> None:
        """Add an action that installs locked wheels into the image or the folder `target`."""
        self.inputs[file] = "".join(f"{package.line}\n" for package in packages).encode()
        self.do("install", requirements=file, target=target)

    def record(self, names: list[str], order: int) -> None:
        """Add an action that fingerprints these packages anew. A higher `order` goes before."""
        if names:
            self.do("record", names=names, file=f"{order}-{self.stage}.jsonl.gz")

    @cached_property
    def files(self) -> Files:
        """Its folder in the context. Read this only when the step is complete."""
        description = {
            "title": self.title,
            "actions": self.actions,
            "env": self.env,
            "watch": sorted(self.watch),
            "rules": {"unprotected_paths": load_policy().protected.unprotected_paths},
        }
        return self.inputs | {"step.json": (json.dumps(description, indent=2) + "\n").encode()}

    @cached_property
    def digest(self) -> str:
        """A hash of all that it reads, which makes an engine run it again when that changes."""
        return storage.digest(self.upstream, digest_of(self.files))[:16]
