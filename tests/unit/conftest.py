import signal
from typing import NamedTuple

import pytest
import tomlkit

from rocmimg.cli.main import main
from rocmimg.recipe.load import load_target
from tests.support.packages import project_files, write_files
from tests.support.planning import modelled, plan_on


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        handler = signal.getsignal(signal.SIGTERM)
        status = main([str(argument) for argument in arguments])
        signal.signal(signal.SIGTERM, handler)
        return Ran(status, *capsys.readouterr())

    return run


@pytest.fixture
def plan(index, tmp_path):
    """Plans a project that needs `requires`, or that is made of `files`."""

    def make(*requires, base=None, recipe=None, files=None, arch="gfx942", **options):
        folder = write_files(tmp_path / "app", project_files("app", requires) if files is None else files)
        (folder / "rocmimg.toml").write_text(tomlkit.dumps({"base": "localhost/modelled", **(recipe or {})}))
        return plan_on(base or modelled(), load_target(str(folder)).for_arch(arch), arch, **options)

    return make
