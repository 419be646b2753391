"""Runs inside a stand-in's build, and gives it a serving engine's real Python and the packages of its release day.

Whatever needs ROCm to compile, or a GPU to import, is a double. /ctx/release.json says which release to imitate.
"""

import compileall
import email
import json
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import shape
from shape import BOTH, SITE, write

CONTEXT = Path("/ctx")
RELEASE = json.loads((CONTEXT / "release.json").read_text())
#: The stand-in has its own of these.
FROM_THE_BASE = ["torch", "torchvision", "torchaudio", "triton"]
#: What SGLang's wheel on the index asks for, and its ROCm build does not.
SGLANG_FOR_CUDA = re.compile(
    r"(cuda-|nvidia-|flashinfer|flash-attn|quack|sgl-deep|sglang-kernel|tokenspeed|tilelang|kernels|torch(?!ao))"
)
NO_GPU_AMDSMI = """
class AmdSmiException(Exception):
    pass

def amdsmi_init(*arguments):
    raise AmdSmiException("there is no GPU")

def __getattr__(name):
    if name.startswith("amdsmi_"):
        return amdsmi_init
    raise AttributeError(name)
"""
NO_GPU_AITER = "raise RuntimeError('rocminfo finds no GPU')\n"
#: SGLang imports its kernels by name, and only calls them on a GPU.
UNCALLABLE_KERNELS = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*arguments, **options):
        raise NotImplementedError(name)

    return kernel
"""


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]


def install_as_on_release_day(requirements):
    with tempfile.TemporaryDirectory() as folder:
        write(f"{folder}/wanted", "\n".join(requirements))
        write(f"{folder}/excluded", "\n".join(FROM_THE_BASE))
        options = [f"--exclude-newer={RELEASE['day']}", f"--excludes={folder}/excluded"]
        shape.install(sys.executable, *options, "--requirements", f"{folder}/wanted")


def double(name, version, module, text, archs=()):
    write(SITE / module / "__init__.py", text)
    if archs:
        shape.hip_library(SITE / module / "_C.abi3.so", archs)
    shape.distribution(name, version, files_in(SITE / module))


def unpacked(sdist, folder):
    with tarfile.open(CONTEXT / sdist) as archive:
        archive.extractall(folder, filter="data")
    return Path(folder, sdist.removesuffix(".tar.gz"))


def requirement_lines(file):
    lines = []
    for line in file.read_text().splitlines():
        line = line.partition("#")[0].strip()
        if line.startswith("-r "):
            lines += requirement_lines(file.with_name(line.removeprefix("-r ")))
        elif line:
            lines.append(line)
    return lines


def vllm():
    shape.install(sys.executable, f"triton=={RELEASE['triton']}")
    with tempfile.TemporaryDirectory() as folder:
        source = unpacked(RELEASE["files"]["vllm"], folder)
        requires = requirement_lines(source / "requirements/rocm.txt")
        install_as_on_release_day(requires)
        shutil.copytree(source / "vllm", SITE / "vllm")
        shutil.copytree(
            unpacked(RELEASE["files"]["flash-attn"], folder) / "flash_attn", SITE / "flash_attn"
        )
    # Named so that Python never tries to import them.
    shape.hip_library(SITE / "vllm/libkernels.so", BOTH)
    shape.hip_library(SITE / "flash_attn/libkernels.so", BOTH)
    write(SITE / "flash_attn_2_cuda.py", "")
    shape.distribution("vllm", f"{RELEASE['version']}+rocm723", files_in(SITE / "vllm"), requires)
    flash_attn_files = [*files_in(SITE / "flash_attn"), SITE / "flash_attn_2_cuda.py"]
    shape.distribution("flash_attn", "2.8.3", flash_attn_files, ["torch", "einops"])
    compileall.compile_dir(SITE / "vllm", quiet=2, workers=0)
    shape.system_python()


def sglang():
    checkout = Path("/sgl-workspace/sglang/python")
    with zipfile.ZipFile(CONTEXT / RELEASE["files"]["sglang"]) as wheel:
        wheel.extractall(
            checkout, [name for name in wheel.namelist() if name.startswith("sglang/")]
        )
        metadata = email.message_from_bytes(
            wheel.read(f"sglang-{RELEASE['version']}.dist-info/METADATA")
        )
    listed = [
        line
        for line in metadata.get_all("Requires-Dist")
        if ";" not in line and not SGLANG_FOR_CUDA.match(line)
    ]
    # The ROCm build stays on an old torchao, and keeps its requirements behind an extra.
    requires = ["torchao==0.9.0" if line.startswith("torchao") else line for line in listed]
    install_as_on_release_day([*requires, "accelerate", "peft", "sglang-router==0.3.2"])
    hook = SITE / "__editable__.sglang.pth"
    write(hook, f"{checkout}\n")
    behind_extra = [f'{line}; extra == "srt_hip"' for line in requires]
    shape.distribution("sglang", RELEASE["version"], [hook], behind_extra, editable=checkout)
    double("sglang-kernel", RELEASE["kernel"], "sgl_kernel", UNCALLABLE_KERNELS, BOTH)
    write(
        "/opt/venv/bin/torchrun",
        '#!/bin/sh\nexec /opt/venv/bin/python -m torch.distributed.run "$@"\n',
    )
    Path("/opt/venv/bin/torchrun").chmod(0o755)
    compileall.compile_dir(checkout, quiet=2, workers=0)


if __name__ == "__main__":
    {"vllm": vllm, "sglang": sglang}[RELEASE["engine"]]()
    shape.rocm_torch(RELEASE["torch"], RELEASE["torch"], BOTH)
    double("amdsmi", "26.2.2", "amdsmi", NO_GPU_AMDSMI)
    double("amd-aiter", "0.1.13.post1", "aiter", NO_GPU_AITER)
    shape.package("torchaudio", "2.9.0+eaa9e4e")
    write("/opt/rocm/.info/version", "7.2.3\n")
