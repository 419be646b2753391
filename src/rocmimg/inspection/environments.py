"""Runs the probe in an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO

from rocmimg.engine import Engine
from rocmimg.image.model import Image
from rocmimg.system import process
from rocmimg.system.probe_runner import BOOTSTRAP, Environment

#: A shell script that runs the code in $0 with the Python that has torch, or else with python3.
_FIND_PYTHON = """
for python in python3 python; do
    if "$python" -c 'import importlib.util as u; assert u.find_spec("torch")' \
</dev/null 2>/dev/null; then
        exec "$python" -c "$0" "$@"
    fi
done
exec python3 -c "$0" "$@"
"""


class ImageEnvironment(Environment):
    """The Python environment of an image. Each question starts a container with `options`."""

    def __init__(
        self, engine: Engine, image: Image, label: str, options: Sequence[str] = ("--user=0",)
    ) -> None:
        self.engine = engine
        self.image = image
        self.label = label
        self.key = image.id
        self.options = options

    def _run(self, command: str, stdin: IO[bytes], stdout: IO[bytes]) -> process.Completed:
        shell_command = ["sh", "-c", _FIND_PYTHON, BOOTSTRAP, command]
        return self.engine.run(self.image.id, shell_command, self.options, stdin, stdout)
