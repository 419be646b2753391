"""Podman."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rocmimg.engine.common import BuildRequest, Engine
from rocmimg.engine.facts import EngineFacts
from rocmimg.errors import InputError, ServiceError
from rocmimg.image.reference import Reference
from rocmimg.image.registry_config import allows_plain_http
from rocmimg.progress import Progress
from rocmimg.system import process, selinux, storage


class Podman(Engine):
    name = "podman"

    @classmethod
    def connect(cls) -> Engine:
        program = shutil.which("podman")
        if program is None:
            raise ServiceError("podman: not installed")
        done = process.run([program, "version", "--format", "{{.Client.Version}}"])
        if done.status:
            raise ServiceError(
                f"podman: {done.last_words(1)}", "Repair Podman's set-up, then try again."
            )
        return cls(program, done.stdout.strip())

    def build_command(self, request: BuildRequest) -> list[str]:
        if request.builder:
            raise InputError(
                "Podman has no builders", "Leave out --builder, or use --engine docker."
            )
        # Docker's format, because OCI's drops a base's SHELL and HEALTHCHECK.
        return [self.program, "build", "--layers", "--force-rm", "--pull=never", "--format=docker"]

    def _run_build(self, command: list[str], on_line: Callable[[str], None]) -> int:
        layers: set[str] = set()

        def note(line: str) -> None:
            layers.update(re.findall(r"^--> (?:Using cache )?([0-9a-f]{11})", line))
            on_line(line)

        with storage.locked(storage.cache_dir("engines") / self.name, shared=True) as lock:
            before, status = self._working_containers(), 1
            try:
                status = process.stream(command, note, stop=_fail_current_step)
            finally:
                # A stage that starts just as another fails loses its container. Builds can share a layer, so this is
                # only safe while no other one runs.
                if status and storage.is_sole_holder(lock):
                    new = self._working_containers() - before
                    if lost := [
                        name
                        for name in new
                        if name[:11] in layers or name.startswith("rocmimg-base-")
                    ]:
                        process.run([self.program, "rm", "--force", *lost])
        return status

    def _working_containers(self) -> set[str]:
        # A remote Podman does not list them, and then there is nothing to be done.
        listing = process.run([self.program, "ps", "--all", "--external", "--format={{.Names}}"])
        return {name for name in listing.stdout.split() if "-working-container" in name}

    def _transfer_flags(self, reference: Reference) -> list[str]:
        return ["--tls-verify=false"] if allows_plain_http(reference.registry) else []

    def untag(self, name: str) -> None:
        self.call("untag", name, name)

    def read_facts(self) -> EngineFacts:
        info = json.loads(self.call("info", "--format=json"))
        host, folder = info["host"], Path(info["store"]["graphRoot"])
        rootless = host["security"]["rootless"]
        return EngineFacts(
            name=self.name,
            store=info["store"]["graphDriverName"],
            folder=folder if not host.get("serviceIsRemote") and os.path.exists(folder) else None,
            rootless=rootless,
            selinux=host["security"]["selinuxEnabled"],
            limits_cpus=not rootless or "cpu" in (host.get("cgroupControllers") or ()),
            runtime=host["ociRuntime"]["name"],
        )

    def prepare_context(self, folders: Sequence[Path], progress: Progress) -> list[str]:
        """Podman mounts parts of the context into each step as they are, so under SELinux they need a label."""
        if not selinux.is_enforcing():
            return []
        try:
            for folder in folders:
                selinux.share_with_containers(folder)
        except OSError as error:
            progress.warn(
                f"cannot give {error.filename} an SELinux label ({error.strerror}), so the build's steps run without "
                "SELinux confinement. To keep it, put that folder on a local disk; ROCMIMG_CACHE_DIR moves the cache."
            )
            return ["--security-opt=label=disable"]
        return []


def _fail_current_step(build: subprocess.Popen[bytes]) -> None:
    """On a signal Podman exits at once and leaves its working containers. When a step fails, it removes them."""

    def keep_at_it() -> None:
        deadline = time.monotonic() + process.SECONDS_TO_CLEAN_UP - 5
        while build.returncode is None and time.monotonic() < deadline:
            for pid in _step_processes(build.pid):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.1)
        process.press_ctrl_c(build)

    if os.path.exists("/proc/self/task") and not os.environ.get("CONTAINER_HOST"):
        threading.Thread(target=keep_at_it, daemon=True).start()
    else:  # the steps run on another machine
        process.press_ctrl_c(build)


def _step_processes(build: int) -> Iterator[int]:
    """The build's descendants that are inside a container, which gives each a second process id."""
    parents, contained = {}, set()
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # it has just ended
            fields = dict(
                line.split(":", 1) for line in status.read_text(errors="replace").splitlines()
            )
            parents[pid := int(status.parent.name)] = int(fields["PPid"])
            if len(fields.get("NSpid", "").split()) > 1:
                contained.add(pid)
    for pid in contained:
        ancestor = pid
        while ancestor in parents and ancestor != build:
            ancestor = parents[ancestor]
        if ancestor == build:
            yield pid
