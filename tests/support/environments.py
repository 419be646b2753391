"""A virtual environment of tiny "ROCm" wheels, for tests that need no engine."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from uv import find_uv_bin

from tests.support.binaries import bundle, elf
from tests.support.containers import execute, rocmimg
from tests.support.packages import wheel, write_files

UV = find_uv_bin()
ROCM = {
    "torch": ("2.13.0+rocm7.2", ["triton-rocm==3.7.1"], "torch"),
    "triton-rocm": ("3.7.1", [], "triton"),
    "torchvision": ("0.28.0+rocm7.2", ["torch"], "torchvision"),
    "flash-attn": ("2.8.3", ["torch"], "flash_attn"),
}
TORCH_FILES = {
    "torch/__init__.py": "from . import version\nBUILD = 'rocm'\n",
    "torch/version.py": "hip = '7.2'\n",
    "torch/lib/libtorch_hip.so": elf({".hip_fatbin": bundle("gfx942", "gfx950")}),
}
BUILDS = (
    "import torch, triton, torchvision, flash_attn; "
    "print({module.BUILD for module in (torch, triton, torchvision, flash_attn)})"
)


class FakeEnvironment:
    """Real pip and uv, whose settings are all in `folder`. rocmimg runs in `folder`/mine."""

    def __init__(self, folder, index):
        self.folder = folder
        self.venv = folder / "venv"
        hidden = ("PIP_", "UV_", "PYTHON", "XDG_CONFIG")
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(hidden)
        }
        self.env = inherited | {
            "PATH": f"{self.venv}/bin:{Path(UV).parent}:{os.environ['PATH']}",
            "VIRTUAL_ENV": str(self.venv),
            "XDG_CONFIG_DIRS": str(folder / "etc"),
            "XDG_CONFIG_HOME": str(folder / "home"),
            "UV_DEFAULT_INDEX": index.url,
            "UV_CACHE_DIR": str(folder / "uv-cache"),
            "UV_LINK_MODE": "copy",
            "PIP_INDEX_URL": index.url,
            "PIP_EXTRA_INDEX_URL": index.url,
            "PIP_NO_CACHE_DIR": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }
        write_files(folder / "mine", {})
        self.run(f"uv venv --python {sys.executable} {self.venv}")
        for name, (version, requires, module) in ROCM.items():
            files = {f"{module}/__init__.py": "BUILD = 'rocm'\n"}
            if name == "torch":
                files = TORCH_FILES
            write_files(folder / "base", dict([wheel(name, version, requires, files)]))
        self.run(f"uv pip install --no-index --find-links base {' '.join(ROCM)}")
        self.site = next(self.venv.glob("lib/*/site-packages"))
        for path in Path(sysconfig.get_path("purelib")).glob("pip*"):
            (self.site / path.name).symlink_to(path)

    def run(self, command, status=0, cwd=".", **variables):
        words = shlex.split(command)
        if words[0] == "pip":
            words = ["python", "-m", *words]
        return execute(*words, env=self.env | variables, cwd=self.folder / cwd, status=status)

    def rocmimg(self, *arguments, **options):
        # PYTHONPATH may be what chooses the rocmimg under test.
        env = self.env | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        return rocmimg(*arguments, env=env, cwd=self.folder / "mine", **options)

    @property
    def is_intact(self):
        return self.run(f'python -c "{BUILDS}"', status=None).out == "{'rocm'}\n"

    def files(self):
        paths = [*self.venv.rglob("*"), *self.folder.glob("etc/**/*")]
        return {
            path: path.is_file() and path.read_bytes()
            for path in paths
            if "__pycache__" not in path.parts
        }

    def save(self, copy):
        """Return a function that brings the environment back to how it is now.

        It comes back in the same place, since a virtual environment and a seal hold their paths.
        """
        shutil.copytree(self.folder, copy, symlinks=True)
        variables = dict(self.env)

        def restore():
            shutil.rmtree(self.folder)
            shutil.copytree(copy, self.folder, symlinks=True)
            self.env = dict(variables)
            return self

        return restore
