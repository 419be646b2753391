"""Docker, through its command line: the SDK cannot drive BuildKit."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rocmimg.engine.common import PLATFORM_FLAG, BuildRequest, Engine
from rocmimg.engine.facts import EngineFacts
from rocmimg.errors import ServiceError, SilenceError
from rocmimg.image.model import Image
from rocmimg.image.reference import Reference
from rocmimg.progress import Progress
from rocmimg.system import process, storage
from rocmimg.system.settings import silence_limit
from rocmimg.system.textfiles import read_toml

#: From this release on, the client needs the buildx plugin to use BuildKit.
NEEDS_BUILDX = 23
CONTAINERD_SOCKET = Path("/run/containerd/containerd.sock")
CONTAINERD_SETTINGS = Path("/etc/containerd/config.toml")
_SYSTEM_PLUGINS = (
    "/usr/local/lib/docker",
    "/usr/local/libexec/docker",
    "/usr/lib/docker",
    "/usr/libexec/docker",
)


def _has_buildx_plugin() -> bool:
    """Looks in the usual places, since asking the client costs a third of a cached build."""
    own = os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker"
    return any(
        os.access(f"{folder}/cli-plugins/docker-buildx", os.X_OK)
        for folder in (own, *_SYSTEM_PLUGINS)
    )


class Docker(Engine):
    name = "docker"

    @classmethod
    def connect(cls) -> Engine:
        program = shutil.which("docker")
        if program is None:
            raise ServiceError("docker: not installed")
        done = process.run([program, "version", "--format", "{{.Server.Version}}"])
        if "podman" in done.stderr.lower() or "podman" in os.path.realpath(program):
            raise ServiceError("docker: this is Podman under another name")
        if done.status:
            raise ServiceError(f"docker: {done.last_words(1)}", "Start Docker, then try again.")
        return cls(program, done.stdout.strip())

    @functools.cached_property
    def buildkit(self) -> list[str]:
        """The command that builds with BuildKit. Debian's older client may stand behind a newer one that cannot."""
        if _has_buildx_plugin() or process.run([self.program, "buildx", "version"]).status == 0:
            return [self.program, "buildx", "build", "--load", "--provenance=false"]
        for program in filter(
            None, (shutil.which("docker", path=folder) for folder in os.get_exec_path())
        ):
            major = re.match(r"Docker version (\d+)", process.run([program, "--version"]).stdout)
            if major and int(major[1]) < NEEDS_BUILDX:
                return [program, "build"]
        hint = (
            "Install the docker-buildx (or docker-buildx-plugin) package, or use --engine podman."
        )
        raise ServiceError("this Docker client cannot use BuildKit", hint)

    def build_command(self, request: BuildRequest) -> list[str]:
        if (request.builder or request.cache_to) and "buildx" not in self.buildkit:
            raise ServiceError(
                "--builder and --cache-to need docker buildx", "Install the docker-buildx package."
            )
        return [
            *self.buildkit,
            "--progress=plain",
            *[f"--builder={request.builder}"] * bool(request.builder),
        ]

    def came_from_registry(self, image: Image, name: Reference, progress: Progress) -> bool | None:
        if not any(entry.endswith(image.id) for entry in image.digests):
            return True  # the classic store, which lists only what it pulled or pushed
        confirmed = storage.cache_dir("origins") / storage.digest(str(name), image.tagged_at)
        if not confirmed.exists():
            if not self._resolves(name, progress):
                return False
            confirmed.touch()
        return True

    def _resolves(self, name: Reference, progress: Progress) -> bool:
        """Whether BuildKit takes this name in FROM. It does for what was pulled, even with the registry down."""
        progress.step(f"Asking docker whether {name.name} came from its registry")
        with storage.scratch() as folder:
            (folder / "Dockerfile").write_text(f"FROM {name}\n")
            command = [
                self.program,
                "buildx",
                "build",
                PLATFORM_FLAG,
                "--progress=plain",
                "--output=type=cacheonly",
            ]
            command.append(str(folder))
            try:
                return process.watch(command, progress.output, silence=silence_limit()).status == 0
            except SilenceError:
                return False

    def _result_flags(self, folder: Path) -> list[str]:
        flags = super()._result_flags(folder)
        if "buildx" in self.buildkit:
            flags.append(f"--metadata-file={folder}/metadata.json")
        return flags

    def _built_image(self, folder: Path) -> str:
        """The classic store knows an image by its configuration's digest, and the containerd store by its manifest's.

        Before 0.36, buildx reports the former whatever the store.
        """
        reported, metadata = super()._built_image(folder), folder / "metadata.json"
        manifest = (
            json.loads(metadata.read_bytes()).get("containerimage.digest", "")
            if metadata.exists()
            else ""
        )
        for candidate in filter(None, (manifest.removeprefix("sha256:"), reported)):
            if image := self.inspect(candidate):
                return image.id
        hint = "Check that the builder loads its results into this Docker: `docker buildx ls`."
        raise ServiceError(
            f"the build made the image {reported[:12]}, but docker does not have it", hint
        )

    def read_facts(self) -> EngineFacts:
        info = json.loads(self.call("info", "--format={{json .}}"))
        endpoint = os.environ.get("DOCKER_HOST") or self.call(
            "context", "inspect", "-f", "{{.Endpoints.docker.Host}}"
        )
        return facts_from(info, endpoint)


def facts_from(info: Mapping[str, Any], endpoint: str) -> EngineFacts:
    """Read the answer of `docker info`, from the daemon at `endpoint`."""
    security = {
        option.split(",")[0].removeprefix("name=") for option in info.get("SecurityOptions") or ()
    }
    uses_containerd = any(
        "containerd.snapshotter" in value for _, value in info.get("DriverStatus") or ()
    )
    folder = Path(info["DockerRootDir"])
    if uses_containerd and "rootless" not in security and _uses_system_containerd(info):
        folder = _system_containerd_root()
    is_here = endpoint.startswith("unix:") and info.get("OperatingSystem") != "Docker Desktop"
    return EngineFacts(
        name="docker",
        store=f"containerd ({info['Driver']})" if uses_containerd else info["Driver"],
        folder=folder if is_here and os.path.exists(folder) else None,
        keeps_downloads=uses_containerd,
        rootless="rootless" in security,
        selinux="selinux" in security,
        limits_cpus=info.get("CpuCfsQuota", True),
        runtime=info.get("DefaultRuntime", ""),
    )


def _uses_system_containerd(info: Mapping[str, Any]) -> bool:
    """Otherwise Docker started one of its own, which keeps images under Docker's data root."""
    if address := (info.get("Containerd") or {}).get("Address"):
        return os.path.realpath(str(address)) == os.path.realpath(CONTAINERD_SOCKET)
    return os.path.exists(CONTAINERD_SOCKET.parent)  # before Docker 27, which does not say


def _system_containerd_root() -> Path:
    """Moving Docker's data root does not move this."""
    settings = read_toml(CONTAINERD_SETTINGS) if os.access(CONTAINERD_SETTINGS, os.R_OK) else {}
    return Path(settings.get("root") or "/var/lib/containerd")
