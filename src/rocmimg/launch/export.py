"""An image in the forms that clusters take."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmimg.engine import Engine
from rocmimg.errors import BuildError, InputError, ServiceError
from rocmimg.image.model import Image
from rocmimg.launch.images import Launch
from rocmimg.launch.read_only import writable_folders
from rocmimg.launch.run import forwarded_names
from rocmimg.probe.vocabulary import Word
from rocmimg.recipe.model import Run
from rocmimg.system import process, storage

#: The Kubernetes Secret from which a Job takes the variables that `run` would forward.
KUBERNETES_SECRET = "rocmimg"
_LONGEST_KUBERNETES_NAME = 63
_NOT_IN_A_KUBERNETES_NAME = re.compile(r"[^a-z0-9]+")
_DEFAULT_COMMAND = ("bash",)


class ExportFormat(Word):
    """What `rocmimg export` can write."""

    #: For Apptainer.
    SIF = "sif"
    #: For enroot, under Slurm.
    SQUASHFS = "squashfs"
    KUBERNETES = "kubernetes"


@dataclass(frozen=True)
class _Signature:
    """The bytes that every file of a format has at a fixed place."""

    magic: bytes
    offset: int


_SIF_SIGNATURE = _Signature(b"SIF_MAGIC", offset=32)
_SQUASHFS_SIGNATURE = _Signature(b"hsqs", offset=0)


@contextlib.contextmanager
def _converting(output: Path, signature: _Signature) -> Iterator[Path]:
    """Give a path to write, which becomes `output` only if it then holds the right kind of file."""
    if storage.is_stream(output):
        message = f"{output} is a device or a pipe, which an image would take the place of"
        raise InputError(message, "Name a file.")
    with tempfile.TemporaryDirectory(prefix=".rocmimg-", dir=output.absolute().parent) as folder:
        partial = Path(folder, "image")
        yield partial
        with partial.open("a+b") as file:  # this mode also opens a file that was never written
            file.seek(signature.offset)
            found = file.read(len(signature.magic))
        if found != signature.magic:
            message = "the converter reported success, but wrote no image"
            raise BuildError(message, "Check its version and the free disk.")
        partial.replace(output)


def _find_program(names: Sequence[str], package: str) -> str:
    for name in names:
        if program := shutil.which(name):
            return program
    raise ServiceError(f"{names[0]} is not installed", f"Install {package}.")


def _require_success(done: process.Completed, program: str) -> None:
    if done.status:
        message = f"{Path(program).name} exited with status {done.status}:\n{done.last_lines()}"
        raise BuildError(message, "Check the free disk beside the output.")


def write_sif(
    engine: Engine, image: Image, launch: Launch, output: Path, command: Sequence[str]
) -> list[str]:
    """Write the image as an Apptainer SIF, and return the command that runs it."""
    program = _find_program(("apptainer", "singularity"), "Apptainer")
    with _converting(output, _SIF_SIGNATURE) as partial:
        archive = partial.with_name("docker.tar")
        # The containerd store takes no bare id.
        engine.call("save", "--output", archive, f"sha256:{image.id}")
        # Apptainer works beside the output, because /tmp is rarely big enough for a ROCm image.
        env = {"APPTAINER_TMPDIR": str(partial.parent), **os.environ}
        source = f"docker-archive://{archive}"
        done = process.run([program, "build", "--disable-cache", partial, source], env=env)
        _require_success(done, program)
    # There is no --rocm: /dev is bound anyway, and before 1.4 that flag put the host's ROCm
    # libraries over the image's.
    start = [Path(program).name, "exec", f"--pwd={image.workdir}", str(output.absolute())]
    if variables := writable_folders(image.labels, image.env, image.id) | launch.run.env:
        start.append("env")
        start += [f"{name}={value}" for name, value in variables.items()]
    return [*start, *(command or _DEFAULT_COMMAND)]


def write_squashfs(
    engine: Engine, image: Image, launch: Launch, output: Path, command: Sequence[str], gpus: int
) -> list[str]:
    """Write the image as a squashfs for enroot, and return the srun command that runs it."""
    program = _find_program(("mksquashfs",), "squashfs-tools 4.5 or later")
    settings = _enroot_settings(image, launch.run)
    with _converting(output, _SQUASHFS_SIGNATURE) as partial:
        archive = partial.with_name("root.tar")
        with engine.stopped_container(image.id) as container:
            for name, text in settings.items():
                file = partial.with_name(name)
                file.write_text(text, "utf-8")
                engine.call("cp", file, f"{container}:/etc/{name}")
            engine.call("export", "--output", archive, container)
        options = ["-tar", "-all-root", "-root-mode", "755", "-quiet", "-no-progress"]
        options += ["-comp", "zstd", "-Xcompression-level", "3"]
        with archive.open("rb") as tar:
            done = process.run([program, "-", partial, *options], stdin=tar)
        _require_success(done, program)
    return [
        "srun",
        f"--gpus-per-node={gpus}",
        f"--container-image={output.absolute()}",
        f"--container-workdir={image.workdir}",
        # Enroot has no hook for AMD GPUs.
        "--container-mounts=/dev/kfd:/dev/kfd,/dev/dri:/dev/dri",
        *(command or _DEFAULT_COMMAND),
    ]


def _enroot_settings(image: Image, run: Run) -> dict[str, str]:
    """Return the two files in /etc that stand in for the configuration, which a squashfs lacks."""
    variables = {**image.env, **writable_folders(image.labels, image.env, image.id), **run.env}
    environment = "".join(f"{name}={value}\n" for name, value in variables.items())
    start_script = (
        f"cd {shlex.quote(image.workdir)} || exit 1\n"
        'if [ $# -gt 0 ]; then exec "$@"; fi\n'
        "exec /bin/bash\n"
    )
    return {"environment": environment, "rc": start_script}


def kubernetes_job(
    image: str, launch: Launch, command: Sequence[str], gpus: int
) -> dict[str, object]:
    """Return the manifest of a Job that runs the command once, in one pod."""
    if not command:
        raise InputError("a Job needs a command", "Give it after --, or pass --smoke.")
    shared_memory = {"medium": "Memory"}
    if size := launch.run.shm_size:
        shared_memory["sizeLimit"] = f"{size[:-1]}{size[-1].upper()}i"  # 32g becomes 32Gi
    pod = {
        "restartPolicy": "Never",
        "containers": [_kubernetes_container(image, launch.run, command, gpus)],
        "volumes": [{"name": "shm", "emptyDir": shared_memory}],
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": _kubernetes_name(launch)},
        "spec": {"backoffLimit": 0, "template": {"spec": pod}},
    }


def _kubernetes_container(
    image: str, run: Run, command: Sequence[str], gpus: int
) -> dict[str, object]:
    env: list[dict[str, object]] = []
    for name, value in run.env.items():
        env.append({"name": name, "value": _kubernetes_literal(value)})
    for name in forwarded_names(run):
        secret = {"name": KUBERNETES_SECRET, "key": name, "optional": True}
        env.append({"name": name, "valueFrom": {"secretKeyRef": secret}})
    container: dict[str, object] = {
        "name": "main",
        "image": image,
        "command": [_kubernetes_literal(word) for word in command],
        "env": env,
        "resources": {"limits": {"amd.com/gpu": gpus}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    if run.ptrace:
        container["securityContext"] = {
            "capabilities": {"add": ["SYS_PTRACE"]},
            "seccompProfile": {"type": "Unconfined"},
        }
    return container


def _kubernetes_literal(text: str) -> str:
    """Escape text for Kubernetes, which expands $(NAME), and reads $$ as $."""
    return text.replace("$", "$$")


def _kubernetes_name(launch: Launch) -> str:
    name = f"{launch.name or 'rocmimg'}-{launch.arch or 'job'}"
    name = _NOT_IN_A_KUBERNETES_NAME.sub("-", name.lower())
    return name[-_LONGEST_KUBERNETES_NAME:].strip("-")
