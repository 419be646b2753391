"""A small base for testing engines: Debian's Python, with doubles of torch and Triton that pass the checks."""

import io
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

from tests.standin.images import digest
from tests.support.binaries import bundle, elf
from tests.support.packages import wheel
from tests.support.system import HOME, SUDO, apt_install, say

SITE = "usr/local/lib/python3.11/dist-packages"
TRITON = """
__version__ = "3.7.1"

def jit(function):
    return function

def compile(source, target):
    class Kernel:
        asm = {"hsaco": open(f"{__path__[0]}/{target}.hsaco", "rb").read()}
    return Kernel
"""
TORCH_FILES = {
    "torch/__init__.py": "from . import version\n",
    "torch/version.py": "hip = '7.2.53211'\n",
    "torch/lib/libtorch_hip.so": elf({".hip_fatbin": bundle("gfx942")}),
}
TRITON_FILES = {
    "triton/__init__.py": TRITON,
    "triton/language.py": "",
    "triton/compiler.py": "def ASTSource(*arguments): pass\n",
    "triton/backends/compiler.py": "def GPUTarget(backend, arch, wavefront): return arch\n",
    "triton/gfx942.hsaco": elf(machine=224, flags=0x4C),  # an AMDGPU code object for gfx942
}
#: For `import --change`.
SETTINGS = [
    "ENV PATH=/usr/local/bin:/usr/bin:/bin",
    'LABEL io.rocmimg.notice="The base is a stand-in with no real torch. It cannot train."',
]
ARCHIVE = HOME / f"tiny-{digest(TORCH_FILES, TRITON_FILES)}.tar"


def ensure():
    """Write the base's root file system to ARCHIVE, from which any engine can import it."""
    if ARCHIVE.exists():
        return
    apt_install("mmdebstrap")
    say("Bootstrapping the tiny base")
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        archive, packages = Path(folder, "root.tar"), Path(folder, "packages")
        left_out = [
            f"--dpkgopt=path-exclude=/usr/share/{name}/*"
            for name in ("doc", "info", "locale", "man")
        ]
        bootstrap = [
            "mmdebstrap",
            "--quiet",
            "--variant=essential",
            "--include=python3,python3-packaging",
            *left_out,
        ]
        with archive.open("wb") as output:
            subprocess.run([*SUDO, *bootstrap, "bookworm", "-"], stdout=output, check=True)
        for name, version, files in (
            ("torch", "2.13.0+rocm7.2", TORCH_FILES),
            ("triton", "3.7.1", TRITON_FILES),
        ):
            zipfile.ZipFile(io.BytesIO(wheel(name, version, files=files)[1])).extractall(packages)
        with tarfile.open(archive, "a") as tar:
            for path in packages.iterdir():
                tar.add(path, f"./{SITE}/{path.name}")
        archive.replace(ARCHIVE)
