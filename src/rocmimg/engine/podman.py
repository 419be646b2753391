"""Podman."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from rocmimg import process
from rocmimg.engine.common import BuildRequest, Engine
from rocmimg.errors import InputError, ServiceError


class Podman(Engine):
    name = "podman"

    @classmethod
    def connect(cls) -> Engine:
        program = shutil.which("podman")
        if program is None:
            raise ServiceError("podman: not installed")
        done = process.run([program, "version", "--format", "{{.Client.Version}}"])
        if done.status:
            raise ServiceError(f"podman: {done.last_words(1)}", "Repair Podman's set-up, then try again.")
        return cls(program, done.stdout.strip())

    def build_command(self, request: BuildRequest) -> list[str]:
        if request.builder:
            raise InputError("Podman has no builders", "Leave out --builder, or use --engine docker.")
        # Docker's format, because OCI's drops a base's SHELL and HEALTHCHECK.
        return [self.program, "build", "--layers", "--force-rm", "--pull=never", "--format=docker"]

    def stage_started(self, line: str) -> str | None:
        match = re.search(r"STEP 1/(\d+): FROM \S+ AS ([\w.-]+)", line)
        return match[2] if match else None

    def untag(self, name: str) -> None:
        self.call("untag", name, name)

    def storage_folder(self) -> Path | None:
        folder = Path(self.call("info", "--format", "{{.Store.GraphRoot}}").strip())
        return folder if folder.exists() else None
