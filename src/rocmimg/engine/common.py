"""What the two engines' command lines have in common."""

from __future__ import annotations

import abc
import contextlib
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, ClassVar

from rocmimg.engine.facts import EngineFacts
from rocmimg.errors import BuildError, InputError, ServiceError, SilenceError
from rocmimg.image.model import PLATFORM, Image
from rocmimg.image.reference import Reference
from rocmimg.progress import Progress
from rocmimg.system import process, storage
from rocmimg.system.settings import silence_limit

PLATFORM_FLAG = f"--platform={PLATFORM}"
#: The status with which `run` reports its own failure rather than the container's.
ENGINE_FAILED = 125
#: Unpacking a layer of 20 GB is silent, so a pull or a push may be so for this many times the usual limit.
TRANSFER_PATIENCE = 5
_BAR = r"\[[=>+ -]+\]"
# The end of a progress line: a bar, a size or a time.
_AMOUNT_SO_FAR = re.compile(rf"\s+({_BAR}|[\d.]+ ?[kKMGT]?i?[Bb]\b|\d+ ?s$).*")
_ABSENT = ("no such image", "no such object", "image not known")
# Both engines may give their runtime's failure the status of a command that cannot be run.
_RUNTIME_FAILED = re.compile(r"OCI permission denied|failed to start shim")
_NO_SUCH_PATH = re.compile(
    r"(?i)could not find the file|could not be found on container|no such container:path"
)


@dataclass(frozen=True)
class BuildRequest:
    context: Path
    network: str | None = None
    secrets: Mapping[str, Path] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    builder: str | None = None
    cache_from: Sequence[str] = ()
    cache_to: Sequence[str] = ()
    #: From `prepare_context`.
    flags: Sequence[str] = ()


class Engine(abc.ABC):
    name: ClassVar[str]

    def __init__(self, program: str, version: str) -> None:
        self.program, self.version = program, version

    @classmethod
    @abc.abstractmethod
    def connect(cls) -> Engine:
        """Raises ServiceError unless the engine is there and answers."""

    @abc.abstractmethod
    def build_command(self, request: BuildRequest) -> list[str]:
        """The start of the command, with the options that differ between engines."""

    @abc.abstractmethod
    def read_facts(self) -> EngineFacts:
        """Ask the engine how it is set up."""

    def prepare_context(self, folders: Sequence[Path], progress: Progress) -> list[str]:
        """Let build steps read these folders of ours, and return any flags that the build then needs."""
        return []

    def came_from_registry(self, image: Image, name: Reference, progress: Progress) -> bool | None:
        """Whether a registry has the image by this name and digest; None if the engine cannot tell.

        Some engines list a digest for every image, also for one that was built or loaded here.
        """
        return None

    def call(self, *arguments: str | Path) -> str:
        done = process.run([self.program, *arguments])
        if done.status:
            raise self._trouble(f"{self.name} {arguments[0]} failed", done.last_words())
        return done.stdout

    def _trouble(self, what: str, output: str) -> ServiceError:
        return ServiceError(
            f"{what}:\n{output}",
            f"Check that {self.name} is running and has disk space, then try again.",
        )

    def inspect(self, name: str) -> Image | None:
        """None only if the engine says that it has no such image."""
        Reference.parse(name)
        done = process.run([self.program, "image", "inspect", name])
        if done.status == 0:
            return Image.from_inspection(json.loads(done.stdout)[0])
        if any(words in done.stderr.lower() for words in _ABSENT):
            return None
        raise self._trouble(f"{self.name} cannot inspect {name}", done.last_words())

    def require(self, name: str) -> Image:
        if image := self.inspect(name):
            return image
        raise InputError(
            f"{self.name} has no image {name}",
            "Build or pull it first, or choose the other --engine.",
        )

    def transfer(self, direction: str, reference: Reference, progress: Progress) -> None:
        """`direction` is "pull" or "push"."""
        progress.step(f"{direction.capitalize()}ing {reference}")
        stages: set[str] = set()

        def note(line: str) -> None:
            stage = _AMOUNT_SO_FAR.sub("", line)
            if stage not in stages:
                stages.add(stage)
                progress.output(stage)

        # Off a terminal an engine says nothing for the whole of a layer, which may take an hour.
        command = [self.program, direction, *self._transfer_flags(reference), str(reference)]
        if direction == "pull":
            command.insert(2, PLATFORM_FLAG)
        try:
            done = process.watch(
                command, note, silence=silence_limit() * TRANSFER_PATIENCE, as_terminal=True
            )
        except SilenceError as error:
            raise ServiceError(f"cannot {direction} {reference}: {error}", error.hint) from error
        if done.status:
            without_bars = [line for line in done.stderr.splitlines() if not re.search(_BAR, line)]
            output = "\n".join(without_bars[-5:])
            raise ServiceError(
                f"cannot {direction} {reference}:\n{output}", self._transfer_hint(output, reference)
            )

    def _transfer_hint(self, output: str, reference: Reference) -> str:
        login = f"`{self.name} login {reference.registry}`"
        if "toomanyrequests" in output or "429 " in output:
            return f"The registry is limiting requests: wait, use a mirror, or run {login}."
        if re.search(r"no matching manifest|no image found in|no match for platform", output):
            return f"Choose an image that is published for {PLATFORM}."
        if "x509:" in output:
            return f"Put the registry's CA certificate in {self.name}'s certs.d/{reference.registry}/ca.crt."
        return f"Check the name, or run {login}."

    def _transfer_flags(self, reference: Reference) -> list[str]:
        return []

    def layer_sizes(self, image: str) -> list[int]:
        """Uncompressed."""
        return [
            int(size)
            for size in self.call("history", "--human=false", "--format={{.Size}}", image).split()
        ]

    def tag(self, image: str, name: str) -> None:
        self.call("tag", image, name)

    def untag(self, name: str) -> None:
        self.call("rmi", "--no-prune", name)

    def run(
        self,
        image: str,
        command: Sequence[str],
        options: Sequence[str] = (),
        stdin: IO[bytes] | None = None,
        stdout: IO[bytes] | None = None,
    ) -> process.Completed:
        """Run a command in a container with no network, whatever the image's entrypoint, and remove the container."""
        name = _container_name()
        start = [
            self.program,
            "run",
            "--rm",
            f"--name={name}",
            "--pull=never",
            "--network=none",
            "--log-driver=none",
        ]
        start.append(PLATFORM_FLAG)
        start += [
            *["--interactive"] * bool(stdin),
            *options,
            f"--entrypoint={command[0]}",
            image,
            *command[1:],
        ]
        try:
            done = process.run(start, stdin=stdin, stdout=stdout)
        except BaseException:
            process.run([self.program, "rm", "--force", name])
            raise
        if done.status == ENGINE_FAILED or (done.status and _RUNTIME_FAILED.search(done.stderr)):
            raise self._trouble(f"{self.name} cannot run a container", done.last_words())
        if done.status:
            self.connect()  # a daemon that dies mid-run looks like a failed command
        return done

    @contextlib.contextmanager
    def stopped_container(self, image: str) -> Iterator[str]:
        """The name of a container that is never started, to copy files into or out of."""
        name = _container_name()
        try:
            options = [
                f"--name={name}",
                PLATFORM_FLAG,
                "--pull=never",
                "--network=none",
                "--entrypoint=true",
            ]
            self.call("create", *options, image)
            yield name
        finally:
            process.run([self.program, "rm", "--force", "--volumes", name])

    def read_folder(self, image: str, folder: str) -> dict[str, bytes]:
        """The files in a small folder of an image, by name; none if it is missing."""
        with self.stopped_container(image) as container, tempfile.TemporaryFile() as archive:
            done = process.run([self.program, "cp", f"{container}:{folder}", "-"], stdout=archive)
            if done.status and _NO_SUCH_PATH.search(done.stderr):
                return {}
            if done.status:
                raise self._trouble(
                    f"{self.name} cannot read {folder} of the image", done.last_words()
                )
            archive.seek(0)
            with tarfile.open(fileobj=archive) as tar:
                files = {
                    Path(member.name).name: tar.extractfile(member)
                    for member in tar
                    if member.isfile()
                }
                return {name: file.read() for name, file in files.items() if file}

    def build(self, request: BuildRequest, on_line: Callable[[str], None]) -> str:
        """Build without a tag, and return the image's id."""
        command = [*self.build_command(request), PLATFORM_FLAG, *request.flags]
        command += [f"--network={request.network}"] if request.network else []
        command += [f"--secret=id={name},src={path}" for name, path in request.secrets.items()]
        command += [f"--label={name}={value}" for name, value in request.labels.items()]
        command += [f"--cache-from={cache}" for cache in request.cache_from]
        command += [f"--cache-to={cache}" for cache in request.cache_to]
        with storage.scratch() as folder:
            command += [*self._result_flags(folder), str(request.context)]
            if self._run_build(command, on_line):
                raise BuildError(f"{self.name} build failed")
            return self._built_image(folder)

    def _result_flags(self, folder: Path) -> list[str]:
        """The flags that make a build say, in `folder`, which image it made."""
        return [f"--iidfile={folder}/id"]

    def _built_image(self, folder: Path) -> str:
        return (folder / "id").read_text().strip().removeprefix("sha256:")

    def _run_build(self, command: list[str], on_line: Callable[[str], None]) -> int:
        return process.stream(command, on_line, env=os.environ | {"DOCKER_BUILDKIT": "1"})


def _container_name() -> str:
    return f"rocmimg-{os.urandom(6).hex()}"
