"""An image in the forms that clusters take."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rocmimg.engine import Engine
from rocmimg.errors import BuildError, InputError, ServiceError
from rocmimg.image.model import Image
from rocmimg.launch.images import Launch
from rocmimg.launch.run import forwarded
from rocmimg.system import process, storage

KUBERNETES_SECRET = "rocmimg"


@contextlib.contextmanager
def _converting(output: Path, magic: bytes, offset: int) -> Iterator[Path]:
    """Gives a path to write. It becomes `output` only if it then holds the right kind of file."""
    if storage.is_stream(output):
        raise InputError(
            f"{output} is a device or a pipe, which an image would take the place of",
            "Name a file.",
        )
    with tempfile.TemporaryDirectory(prefix=".rocmimg-", dir=output.absolute().parent) as folder:
        partial = Path(folder, "image")
        yield partial
        with partial.open("a+b") as file:
            file.seek(offset)
            if file.read(len(magic)) != magic:
                raise BuildError(
                    "the converter reported success, but wrote no image",
                    "Check its version and the free disk.",
                )
        partial.replace(output)


def _find_program(programs: Sequence[str], package: str) -> str:
    if program := next(filter(None, map(shutil.which, programs)), None):
        return program
    raise ServiceError(f"{programs[0]} is not installed", f"Install {package}.")


def _succeeded(done: process.Completed, program: str) -> None:
    if done.status:
        raise BuildError(
            f"{Path(program).name} exited with status {done.status}:\n{done.last_words()}",
            "Check the free disk beside the output.",
        )


def write_sif(
    engine: Engine, image: Image, launch: Launch, output: Path, command: Sequence[str]
) -> list[str]:
    """Returns the command that runs it."""
    program = _find_program(("apptainer", "singularity"), "Apptainer")
    with _converting(output, b"SIF_MAGIC", 32) as partial:
        archive = partial.with_name("docker.tar")
        engine.call(
            "save", "--output", archive, f"sha256:{image.id}"
        )  # the containerd store takes no bare id
        # Beside the output: /tmp is rarely big enough for a ROCm image.
        env = {"APPTAINER_TMPDIR": str(partial.parent), **os.environ}
        _succeeded(
            process.run(
                [program, "build", "--disable-cache", partial, f"docker-archive://{archive}"],
                env=env,
            ),
            program,
        )
    # No --rocm: /dev is bound anyway, and before 1.4 that flag put the host's ROCm libraries over the image's.
    variables = (
        ["env", *(f"{name}={value}" for name, value in launch.run.env.items())]
        if launch.run.env
        else []
    )
    return [
        Path(program).name,
        "exec",
        f"--pwd={image.workdir}",
        str(output.absolute()),
        *variables,
        *(command or ["bash"]),
    ]


def write_squashfs(
    engine: Engine, image: Image, launch: Launch, output: Path, command: Sequence[str], gpus: int
) -> list[str]:
    """Returns the srun line. A root file system has no configuration, so enroot reads it from two files in /etc."""
    program = _find_program(("mksquashfs",), "squashfs-tools 4.5 or later")
    settings = {
        "environment": "".join(
            f"{name}={value}\n" for name, value in {**image.env, **launch.run.env}.items()
        ),
        "rc": f'cd {shlex.quote(image.workdir)} || exit 1\nif [ $# -gt 0 ]; then exec "$@"; fi\nexec /bin/bash\n',
    }
    with _converting(output, b"hsqs", 0) as partial:
        archive = partial.with_name("root.tar")
        with engine.stopped_container(image.id) as container:
            for name, text in settings.items():
                partial.with_name(name).write_text(text, "utf-8")
                engine.call("cp", partial.with_name(name), f"{container}:/etc/{name}")
            engine.call("export", "--output", archive, container)
        with archive.open("rb") as tar:
            options = ["-tar", "-all-root", "-root-mode", "755", "-quiet", "-no-progress"]
            options += ["-comp", "zstd", "-Xcompression-level", "3"]
            _succeeded(process.run([program, "-", partial, *options], stdin=tar), program)
    container_flags = [
        f"--container-image={output.absolute()}",
        f"--container-workdir={image.workdir}",
    ]
    # Enroot has no hook for AMD GPUs.
    return [
        "srun",
        f"--gpus-per-node={gpus}",
        *container_flags,
        "--container-mounts=/dev/kfd:/dev/kfd,/dev/dri:/dev/dri",
        *(command or ["bash"]),
    ]


def kubernetes_job(image: str, launch: Launch, command: Sequence[str], gpus: int) -> dict[str, Any]:
    if not command:
        raise InputError("a Job needs a command", "Give it after --, or pass --smoke.")

    def literal(text: str) -> str:
        return text.replace("$", "$$")  # Kubernetes expands $(NAME), and reads $$ as $

    env: list[dict[str, Any]] = [
        {"name": name, "value": literal(value)} for name, value in launch.run.env.items()
    ]
    env += [
        {
            "name": name,
            "valueFrom": {
                "secretKeyRef": {"name": KUBERNETES_SECRET, "key": name, "optional": True}
            },
        }
        for name in forwarded(launch.run)
    ]
    container: dict[str, Any] = {
        "name": "main",
        "image": image,
        "command": list(map(literal, command)),
        "env": env,
        "resources": {"limits": {"amd.com/gpu": gpus}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    if launch.run.ptrace:
        container["securityContext"] = {
            "capabilities": {"add": ["SYS_PTRACE"]},
            "seccompProfile": {"type": "Unconfined"},
        }
    size = launch.run.shm_size
    shared_memory = {"medium": "Memory"} | (
        {"sizeLimit": f"{size[:-1]}{size[-1].upper()}i"} if size else {}
    )
    pod = {
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": shared_memory}],
    }
    name = re.sub(r"[^a-z0-9]+", "-", f"{launch.name or 'rocmimg'}-{launch.arch or 'job'}".lower())[
        -63:
    ].strip("-")
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {"backoffLimit": 0, "template": {"spec": pod}},
    }
