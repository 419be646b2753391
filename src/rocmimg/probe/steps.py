"""Carries out one step of the Dockerfile, from the step.json that the host wrote for it. Nothing is resolved here."""

from __future__ import annotations

import gzip
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Mapping
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from . import seal
from .backend import built_metadata, call_hook
from .cpus import usable_cpus
from .dists import canonical, installed
from .fingerprints import stamps, write_snapshot
from .vocabulary import InstallKind

MOUNTS = Path("/run/rocmimg")
SETTINGS_SECRET = Path("/run/secrets/rocmimg")
CA_SECRET = Path("/run/secrets/ca")
CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
)
CHECKOUT_NOTE = "checkout.txt"


class StepError(Exception):
    pass


class Step:
    """Each public method is an action that step.json can name."""

    def __init__(self, folder: Path, spec: Mapping[str, Any]) -> None:
        self.folder, self.rules = folder, spec["rules"]
        settings = (
            json.loads(SETTINGS_SECRET.read_text("utf-8")) if SETTINGS_SECRET.is_file() else {}
        )
        # The base's own uv settings would change what the lock installs.
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
        jobs = str(min(usable_cpus(), settings.get("jobs", sys.maxsize)))
        self.env |= {
            "MAX_JOBS": jobs,
            "CMAKE_BUILD_PARALLEL_LEVEL": jobs,
            **settings.get("env", {}),
            **spec["env"],
        }
        if CA_SECRET.is_file():
            self.env |= dict.fromkeys(CA_VARIABLES, str(CA_SECRET))

    def _run(self, *command: str | Path, cwd: str | None = None) -> None:
        subprocess.run([str(part) for part in command], env=self.env, cwd=cwd, check=True)

    def _uv_pip(self, action: str, *arguments: str | Path) -> None:
        # --no-config: a project's [tool.uv] would override the lock, and the seal must not steer a build.
        options = [
            "--no-config",
            f"--cache-dir={MOUNTS}/cache",
            f"--python={sys.executable}",
            "--break-system-packages",
        ]
        self._run(MOUNTS / "installer/uv", "pip", action, *options, *arguments)

    def _uv_install(self, *arguments: str | Path) -> None:
        self._uv_pip(
            "install",
            "--no-deps",
            "--only-binary=:all:",
            "--compile-bytecode",
            "--link-mode=copy",
            *arguments,
        )

    def apt(self, packages: list[str]) -> None:
        self.env["DEBIAN_FRONTEND"] = "noninteractive"
        # As root, because apt's own user cannot read the secret.
        trust = (
            [f"-oAcquire::https::CaInfo={CA_SECRET}", "-oAPT::Sandbox::User=root"]
            if CA_SECRET.is_file()
            else []
        )
        self._run("apt-get", *trust, "update")
        self._run("apt-get", *trust, "install", "--yes", "--no-install-recommends", "--", *packages)
        self._run("apt-get", "clean")
        self._run("find", "/var/lib/apt/lists", "-type", "f", "-delete")

    def uninstall(self, names: list[str]) -> None:
        present = [dist for name, dist in installed().items() if name in names]
        for dist in present:
            if dist.kind is InstallKind.EGG:  # uv does not see eggs
                self._run("rm", "-rf", "--", dist.location)
            else:
                self._uv_pip("uninstall", dist.name)
                if dist.checkout and dist.info.endswith(".egg-info"):
                    shutil.rmtree(dist.info, ignore_errors=True)

    def install(self, requirements: str, target: str | None = None) -> None:
        into = [f"--target={target}"] if target else []
        if target:
            Path(target).mkdir(parents=True, exist_ok=True)
        if (self.folder / requirements).read_text("utf-8").strip():
            self._uv_install(
                "--require-hashes", *into, "--requirements", self.folder / requirements
            )

    def build(
        self,
        package: Mapping[str, Any],
        source: str,
        tools: str,
        output: str,
        editable: bool = False,
    ) -> None:
        """Build a wheel from a folder or an archive, and hold it to what the plan was told."""
        with tempfile.TemporaryDirectory() as scratch:
            root = self.folder / source
            if root.is_file():
                root = _unpack(root, Path(scratch))
            hook = "build_editable" if editable else "build_wheel"
            project = root / package["subdirectory"]
            call_hook(
                hook,
                project,
                Path(output),
                package["system"],
                Path(tools),
                self.env | package["env"],
            )
        built = HeaderParser().parsestr(built_metadata(Path(output)))
        name, version = canonical(built["Name"]), built["Version"]
        expected = package["version"]
        if name != package["name"] or (
            expected and version.partition("+")[0] != expected.partition("+")[0]
        ):
            raise StepError(
                f"the wheel is {name} {version}, but the plan was made for {package['name']} {expected or ''}. "
                "Correct its `name` or `version` in the recipe."
            )
        if editable:
            Path(output, CHECKOUT_NOTE).write_text(project.resolve().as_uri(), "utf-8")

    def install_wheels(self, folders: list[str]) -> None:
        paths = [self.folder / folder for folder in folders]
        names = [canonical(next(path.glob("*.whl")).name.partition("-")[0]) for path in paths]
        # By name: a wheel installed by path would leave a dead address in `pip freeze`.
        self._uv_install(
            "--no-index", "--reinstall", *(f"--find-links={path}" for path in paths), *names
        )
        for name, path in zip(names, paths, strict=True):
            if (path / CHECKOUT_NOTE).exists():
                _mark_editable(name, (path / CHECKOUT_NOTE).read_text("utf-8"))

    def unpack(self, archive: str, target: str) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(
                _unpack(self.folder / archive, Path(scratch)),
                target,
                symlinks=True,
                dirs_exist_ok=True,
            )

    def copy(self, file: str, target: str) -> None:
        Path(target).mkdir(parents=True, exist_ok=True)
        shutil.copy(self.folder / file, target)

    def delete(self, paths: list[str]) -> None:
        for path in paths:
            shutil.rmtree(path)

    def patch(self, file: str, directory: str) -> None:
        self._run(
            "patch",
            "-p1",
            "--batch",
            "--forward",
            "--fuzz=0",
            "-i",
            self.folder / file,
            cwd=directory,
        )

    def shell(self, script: str) -> None:
        self._run("bash", "-euo", "pipefail", "-c", script)

    def write(self, files: Mapping[str, str]) -> None:
        seal.write_files(files)

    def record(self, names: list[str], file: str) -> None:
        """Fingerprint packages that this step made or replaced; from here on they are protected."""
        seal.IMAGE_STATE.mkdir(parents=True, exist_ok=True)
        with gzip.open(seal.IMAGE_STATE / file, "wt", encoding="utf-8") as output:
            for name, dist in installed().items():
                if name in names:
                    write_snapshot(dist, dist.footprint(), self.rules, output)


def _mark_editable(name: str, url: str) -> None:
    info = Path(installed()[name].info)
    (info / "direct_url.json").write_text(
        json.dumps({"url": url, "dir_info": {"editable": True}}), "utf-8"
    )
    with (info / "RECORD").open("a", encoding="utf-8") as record:
        record.write(f"{info.name}/direct_url.json,,\n")


def _unpack(archive: Path, scratch: Path) -> Path:
    """The host has already read this archive, and refused it if it was too large or a name reached outside."""
    if zipfile.is_zipfile(archive) and not tarfile.is_tarfile(archive):
        shutil.unpack_archive(archive, scratch, "zip")
    else:
        subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", scratch], check=True)
    entries = list(scratch.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else scratch


def run_step(folder: Path, spec: Mapping[str, Any]) -> None:
    step = Step(folder, spec)
    watched = (
        [dist for name, dist in installed().items() if name in spec["watch"]]
        if spec["watch"]
        else []
    )
    before = {dist.name: stamps(dist.files(), step.rules) for dist in watched}
    for action in spec["actions"]:
        try:
            getattr(step, action["do"])(**action["with"])
        except subprocess.CalledProcessError as error:
            program = (
                "the build backend" if error.cmd[0] == sys.executable else Path(error.cmd[0]).name
            )
            raise StepError(
                f"{spec['title']}: {program} exited with status {error.returncode}"
            ) from None
        except (OSError, StepError) as error:
            raise StepError(f"{spec['title']}: {error}") from None
    for name, files in before.items():
        now = stamps(files, step.rules)
        # Only size and mtime: this is to name the culprit, and the final check compares contents.
        if harmed := [path for path, stamp in files.items() if now.get(path, ())[:2] != stamp[:2]]:
            raise StepError(
                f"{spec['title']}: this step changed {len(harmed)} file(s) of the protected package {name}, such as "
                f'{min(harmed)}. Stop it from installing packages by itself, or declare `replaces = ["{name}"]`.'
            )
