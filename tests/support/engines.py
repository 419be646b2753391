"""The four engines of the contract suite, each used as its own user would."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.standin import tiny
from tests.support.containers import execute, rocmimg
from tests.support.podmans import ROOTLESS_UID
from tests.support.system import LAUNCHERS, SUDO

ENGINES = ("docker", "docker-containerd", "podman", "podman4-rootless")
#: The tiny base has no compiler.
TINY_FLAGS = ["--arch=gfx942", "--network=host", "--skip-check=triton-host"]


@dataclass
class EngineUser:
    name: str
    #: A folder that this user owns.
    folder: Path

    def __post_init__(self):
        self.program = "podman" if "podman" in self.name else "docker"
        self.launcher = LAUNCHERS / self.name

    def _start(self, variables):
        if "rootless" in self.name:  # the test may have written there since
            execute(*SUDO, "chown", "-hR", ROOTLESS_UID, self.folder)
        settings = {
            "ROCMIMG_CACHE_DIR": self.folder / "cache",
            "ROCMIMG_HOST_ROOT": self.folder / "no-gpus",
        }
        pairs = [f"{name}={value}" for name, value in (settings | variables).items()]
        return [self.launcher, "env", f"--chdir={self.folder}", *pairs]

    def rocmimg(self, *arguments, status=0, **variables):
        return rocmimg(
            *arguments,
            program=[*self._start(variables), sys.executable, "-m", "rocmimg"],
            status=status,
        )

    def execute(self, *command, status=0, **variables):
        return execute(*self._start(variables), *command, status=status)

    def call(self, *arguments, **options):
        """Run the engine's own command."""
        if self.program == "podman" and arguments[0] in ("push", "pull"):
            arguments = (arguments[0], "--tls-verify=false", *arguments[1:])
        return self.execute(self.program, *arguments, **options).out.strip()

    def inspect(self, image):
        return json.loads(self.call("image", "inspect", image))[0]

    def import_tiny_base(self, name):
        """The variable makes it an image of its own, on which no build has cached a step."""
        changes = [
            f"--change={line}" for line in (*tiny.SETTINGS, f"ENV TEST_RUN={os.urandom(4).hex()}")
        ]
        with tiny.ARCHIVE.open("rb") as archive:
            execute(*self._start({}), self.program, "import", *changes, "-", name, stdin=archive)
        return name
