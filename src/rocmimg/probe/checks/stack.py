"""Checks on torch and Triton."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from ..dists import installed
from ..elf import parse_elf
from ..evidence import gather
from ..vocabulary import Status
from .model import NO_ARCH, Expected, Result, describe

RESTORE = (
    "Start from a ROCm base, and let `rocmimg build` or `rocmimg guard` keep installers off it."
)


def torch_is_hip(expected: Expected) -> Result:
    dist = installed().get("torch")
    if dist is None:
        return Result(Status.FAILED, f"torch is not installed. {RESTORE}")
    evidence = gather(dist.files(), expected.rules)
    if not evidence.rocm:
        kind = (
            f"a CUDA build ({evidence.cuda[0]})"
            if evidence.cuda
            else "not a HIP build: no library of it uses ROCm"
        )
        return Result(Status.FAILED, f"{dist} is {kind}. {RESTORE}")
    try:
        import torch
    except Exception as error:
        return Result(Status.FAILED, f"{dist} does not import: {describe(error)}. {RESTORE}")
    if not torch.version.hip:
        return Result(
            Status.FAILED, f"torch.version.hip is not set in {torch.__file__} ({dist}). {RESTORE}"
        )
    return Result(Status.PASSED, f"{dist}, HIP {torch.version.hip}")


def gpu_target(arch: str) -> Any:
    from triton.backends.compiler import GPUTarget

    wavefront = 64 if arch.startswith("gfx9") else 32
    return GPUTarget("hip", arch, wavefront)


def triton_compiles(expected: Expected) -> Result:
    if not expected.arch:
        return NO_ARCH
    try:
        import triton
        from triton.compiler import ASTSource

        from .kernels import square_matrix
    except Exception as error:
        return Result(Status.FAILED, f"triton does not import: {describe(error)}. {RESTORE}")
    name = f"triton {triton.__version__}"
    try:
        source = ASTSource(square_matrix, {"source": "*fp16", "target": "*fp32"})
    except TypeError as error:
        return Result(
            Status.NOT_CHECKED,
            f"{name} has a compiler interface that we do not know: {describe(error)}",
        )
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)  # the compiler gives its reason there, not in the exception
        try:
            code = triton.compile(source, target=gpu_target(expected.arch)).asm["hsaco"]
        except Exception as error:
            log.seek(0)
            reason = next(
                (line.partition("error:")[2].strip() for line in log if "error:" in line),
                describe(error),
            )
            fix = "Use a base whose Triton supports that arch."
            return Result(
                Status.FAILED, f"{name} cannot compile for {expected.arch}: {reason[:300]}. {fix}"
            )
    elf = parse_elf(lambda offset, size: code[offset : offset + size])
    if (
        elf is None
        or expected.rules["machines"].get(str(elf.amdgpu_machine), expected.arch) != expected.arch
    ):
        return Result(
            Status.FAILED,
            f"{name} gave no {expected.arch} code object. Unset TRITON_OVERRIDE_ARCH if it is set.",
        )
    return Result(Status.PASSED, f"{name} compiled a matrix kernel for {expected.arch}")


def triton_host_module_builds(expected: Expected) -> Result:
    """Triton compiles its driver.c at the first launch. Loading the result needs a GPU; building it does not."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return Result(Status.FAILED, f"triton is not installed. {RESTORE}")
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        fix = 'Add `apt = ["gcc", "libc6-dev"]`.'
        return Result(
            Status.FAILED,
            f"no C compiler ({compiler or 'gcc or clang'}) for Triton's first launch. {fix}",
        )
    # Debian's default scheme names /usr/local/include, where its headers are not.
    headers = sysconfig.get_path("include", "posix_prefix")
    backend = Path(spec.origin).parent / "backends" / "amd"
    with tempfile.TemporaryDirectory() as scratch:

        def errors_in(source: Path) -> str:
            flags = [
                "-shared",
                "-fPIC",
                f"-I{headers}",
                f"-I{backend}/include",
                "-o",
                f"{scratch}/module.so",
            ]
            done = subprocess.run(
                [compiler, str(source), *flags], capture_output=True, text=True, check=False
            )
            lines = [line for line in done.stderr.splitlines() if "error" in line] or [
                f"status {done.returncode}"
            ]
            return lines[0] if done.returncode else ""

        if not (real := errors_in(backend / "driver.c")):
            return Result(Status.PASSED, f"{compiler} builds Triton's HIP driver module")
        Path(scratch, "least.c").write_text("#include <Python.h>\n")
        if least := errors_in(Path(scratch, "least.c")):
            fix = 'Add Python\'s and libc\'s headers, as in `apt = ["python3-dev", "libc6-dev"]`.'
            return Result(
                Status.FAILED,
                f"{compiler} cannot build a module for Triton's first launch: {least}. {fix}",
            )
    return Result(
        Status.NOT_CHECKED,
        f"{compiler} builds Python modules, but this Triton builds its own another way: {real}",
    )
