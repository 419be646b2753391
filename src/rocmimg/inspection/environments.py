"""Runs the probe in an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO

from rocmimg.engine import Engine
from rocmimg.image.model import Image
from rocmimg.system import process
from rocmimg.system.probe_runner import BOOTSTRAP, Environment

_FIND_PYTHON = """
for python in python3 python; do
    if "$python" -c 'import importlib.util as u; assert u.find_spec("torch")' </dev/null 2>/dev/null; then
        exec "$python" -c "$0" "$@"
    fi
done
exec python3 -c "$0" "$@"
"""


class ImageEnvironment(Environment):
    def __init__(
        self, engine: Engine, image: Image, label: str, options: Sequence[str] = ("--user=0",)
    ) -> None:
        self.engine, self.image, self.label, self.key, self.options = (
            engine,
            image,
            label,
            image.id,
            options,
        )

    def _run(self, command: str, stdin: IO[bytes], stdout: IO[bytes]) -> process.Completed:
        return self.engine.run(
            self.image.id,
            ["sh", "-c", _FIND_PYTHON, BOOTSTRAP, command],
            self.options,
            stdin,
            stdout,
        )
