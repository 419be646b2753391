"""Checks on flash-attn that need no GPU.

A wrong backend spoils gradients while rewards look normal. torch, Triton and flash-attn are
imported inside the functions, since they may be missing, and read their switches when imported.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from ..dists import Dist, installed
from ..evidence import gather
from ..hooks import flash_attn_limits
from ..vocabulary import Status
from .binaries import judge_targets, targets_by_piece
from .model import NO_ARCH, Expected, Result, error_summary
from .stack import gpu_target

#: flash-attn uses its Triton backend only if this is exactly TRUE.
TRITON_SWITCH = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
AUTOTUNE_SWITCH = "FLASH_ATTENTION_TRITON_AMD_AUTOTUNE"
#: The file by which the Triton backend is recognised.
TRITON_BACKEND_FILE = "/flash_attn_triton_amd/interface_fa.py"
#: The interpreter compiles nothing, so this will do when no arch is known.
FALLBACK_ARCH = "gfx942"
REINSTALL = 'Set `flash-attn = "triton"` in the recipe, on a base whose Triton is 3.2 to 3.8.'


class _Kernels(Enum):
    """The kind of kernels that an installed flash-attn has."""

    COMPILED_FOR_ROCM = auto()
    COMPILED_FOR_CUDA = auto()
    TRITON = auto()
    UNKNOWN = auto()


def _kernels_of(dist: Dist, expected: Expected) -> _Kernels:
    files = dist.files()
    evidence = gather(files, expected.rules)
    if evidence.rocm:
        return _Kernels.COMPILED_FOR_ROCM
    if evidence.cuda:
        return _Kernels.COMPILED_FOR_CUDA
    if any(path.endswith(TRITON_BACKEND_FILE) for path in files):
        return _Kernels.TRITON
    return _Kernels.UNKNOWN


def _triton_flash_attn(expected: Expected) -> Dist | None:
    """Return flash-attn, if it is installed with only its Triton backend."""
    dist = installed().get("flash-attn")
    if dist is not None and _kernels_of(dist, expected) is _Kernels.TRITON:
        return dist
    return None


def _without_triton_backend(expected: Expected) -> list[Result]:
    """Return what a proof of the Triton backend reports when it finds none to prove.

    It does not apply to a compiled flash-attn. One of another layout may well use Triton.
    """
    dist = installed().get("flash-attn")
    if dist is not None and _kernels_of(dist, expected) is _Kernels.UNKNOWN:
        return [_unknown_layout(dist)]
    return []


def _unknown_layout(dist: Dist) -> Result:
    detail = f"{dist} has a layout that we do not know; `rocmimg-check --gpu` tests it"
    return Result(Status.NOT_CHECKED, detail)


def backend_is_usable(expected: Expected) -> Result:
    """Check that flash-attn has kernels for this arch, and is set to use them."""
    dist = installed().get("flash-attn")
    if dist is None:
        if expected.needs_flash_attn:
            detail = f"flash-attn is not installed, and the recipe needs it. {REINSTALL}"
            return Result(Status.FAILED, detail)
        return Result(Status.NOT_CHECKED, "flash-attn is not installed")

    kernels = _kernels_of(dist, expected)
    if kernels is _Kernels.COMPILED_FOR_ROCM:
        return _judge_compiled_backend(dist, expected)
    if kernels is _Kernels.TRITON:
        return _judge_triton_backend(dist)
    if kernels is _Kernels.COMPILED_FOR_CUDA:
        return Result(Status.FAILED, f"{dist} is a CUDA build. {REINSTALL}")
    return _unknown_layout(dist)


def _judge_compiled_backend(dist: Dist, expected: Expected) -> Result:
    if not expected.arch:
        return NO_ARCH
    evidence = gather(dist.files(), expected.rules)
    pieces = targets_by_piece(dist, evidence, [], expected) or {str(dist): None}
    result = judge_targets(pieces, expected.arch, expected)
    if os.environ.get(TRITON_SWITCH) == "TRUE" and result.status != Status.FAILED:
        detail = f"{dist} is compiled, but {TRITON_SWITCH}=TRUE bypasses its kernels. Unset it."
        return Result(Status.WARNING, detail)
    return result


def _judge_triton_backend(dist: Dist) -> Result:
    switch = os.environ.get(TRITON_SWITCH)
    if switch != "TRUE":
        state = "is not set" if switch is None else f"is {switch!r}"
        problem = f"{dist} has only its Triton backend, and {TRITON_SWITCH} {state}"
        return Result(Status.FAILED, f"{problem}. Set it to exactly TRUE in ENV.")
    try:
        from flash_attn import flash_attn_varlen_func  # noqa: F401
    except Exception as error:
        if os.environ.get(AUTOTUNE_SWITCH, "").lower() in ("1", "true", "yes"):
            return Result(Status.NOT_CHECKED, f"with {AUTOTUNE_SWITCH} set, importing needs a GPU")
        return Result(Status.FAILED, f"{dist} does not import: {error_summary(error)}. {REINSTALL}")
    return Result(Status.PASSED, f"{dist} imports with its Triton-AMD backend")


def known_limits(expected: Expected) -> list[Result]:
    """Check that a release which cannot do sliding windows says so, rather than ignore them."""
    dist = installed().get("flash-attn")
    if dist is None or not dist.version.startswith(flash_attn_limits.RELEASE):
        return []
    if _kernels_of(dist, expected) is not _Kernels.TRITON:
        return []
    _set_switches(interpret=False)
    backend = f"the Triton backend of {dist}"
    if _refuses_a_window():
        detail = f"{backend} raises where a sliding window or softcap would change the result"
        return [Result(Status.PASSED, detail)]
    return [Result(Status.WARNING, f"{backend} silently ignores sliding windows and softcap")]


def _refuses_a_window() -> bool:
    try:
        import torch
        from flash_attn import flash_attn_func

        _allow_cpu_tensors()
        tokens = torch.zeros(1, 8, 1, 16, dtype=torch.float16)
        flash_attn_func(tokens, tokens, tokens, causal=True, window_size=(2, 0))
    except Exception as error:  # without the guard, the call goes on and finds no GPU
        return isinstance(error, NotImplementedError) and flash_attn_limits.SWITCH in str(error)
    return False


def compiles(expected: Expected) -> list[Result]:
    """Check that the Triton backend's forward and backward kernels compile for the arch."""
    dist = _triton_flash_attn(expected)
    if dist is None:
        return _without_triton_backend(expected)
    if not expected.arch:
        return [NO_ARCH]
    return [_compile_kernels(dist, expected.arch)]


def _compile_kernels(dist: Dist, arch: str) -> Result:
    _set_switches(interpret=False)
    try:
        compiled = _pretend_gpu(arch, interpret=False)
    except Exception as error:
        return _cannot_pretend("Triton without a GPU", error)
    from . import packed

    try:
        _allow_cpu_tensors()
        packed.run_flash_attn("cpu")
    except Exception as error:
        return _kernels_fail(dist, f"compile for {arch}", error)
    names = {kernel.name for kernel in compiled if kernel.asm["hsaco"]}
    if len(names) < 2:
        detail = f"{dist} did not launch both a forward and a backward kernel. {REINSTALL}"
        return Result(Status.FAILED, detail)
    detail = f"{len(names)} varlen forward and backward kernels compile for {arch}"
    return Result(Status.PASSED, detail)


def keeps_sequences_apart(expected: Expected) -> list[Result]:
    """Check, in Triton's interpreter, that the Triton backend is right on packed sequences."""
    dist = _triton_flash_attn(expected)
    if dist is None:
        return _without_triton_backend(expected)
    return [_interpret_kernels(dist, expected.arch or FALLBACK_ARCH)]


def _interpret_kernels(dist: Dist, arch: str) -> Result:
    _set_switches(interpret=True)
    try:
        _pretend_gpu(arch, interpret=True)
    except Exception as error:
        method = "Triton's interpreter (which before 3.7 needs numpy below 2.4)"
        return _cannot_pretend(method, error)
    from . import packed

    try:
        _allow_cpu_tensors()
        found = packed.run_flash_attn("cpu")
    except Exception as error:
        return _kernels_fail(dist, "run", error)
    return packed.judge(found, str(dist))


def _cannot_pretend(method: str, error: Exception) -> Result:
    detail = f"{method} fails on a trivial kernel here: {error_summary(error)}"
    return Result(Status.NOT_CHECKED, detail)


def _kernels_fail(dist: Dist, action: str, error: Exception) -> Result:
    detail = f"the varlen kernels of {dist} do not {action}: {error_summary(error)}. {REINSTALL}"
    return Result(Status.FAILED, detail)


def _set_switches(*, interpret: bool) -> None:
    """Turn the Triton backend on. The `flash-attn` check judges the image's own setting."""
    os.environ[TRITON_SWITCH] = "TRUE"
    os.environ[AUTOTUNE_SWITCH] = "0"
    os.environ["TRITON_INTERPRET"] = "1" if interpret else "0"


def _allow_cpu_tensors() -> None:
    """Register flash-attn's operators for the CPU. It registers them for GPU tensors only."""
    from flash_attn import flash_attn_interface

    for operator in vars(flash_attn_interface).values():
        if type(operator).__name__ == "CustomOpDef":
            operator.register_kernel("cpu")(operator._init_fn)


class _PretendDriver:
    """Answers what Triton asks of a GPU's driver, as if there were one device of this arch."""

    def __init__(self, arch: str) -> None:
        self._arch = arch

    def get_current_target(self) -> object:
        return gpu_target(self._arch)

    def get_active_torch_device(self) -> object:
        import torch

        return torch.device("cpu")

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int = 0) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return lambda *_, **__: [1.0, 1.0, 1.0]


def _pretend_gpu(arch: str, *, interpret: bool) -> list[Any]:
    """Make Triton's launches work without a GPU, and raise if that fails on our own kernel.

    Unless they are interpreted, launches only compile, and add their kernel to the returned list.
    """
    import torch
    import triton

    torch.set_num_threads(1)
    triton.runtime.driver.set_active(_PretendDriver(arch))
    compiled: list[Any] = []
    if not interpret:
        launch = triton.JITFunction.run

        def compile_only(function: object, *arguments: object, **options: object) -> object:
            options["warmup"] = True
            kernel = launch(function, *arguments, **options)
            compiled.append(kernel)
            return kernel

        triton.JITFunction.run = compile_only
    from .kernels import count_up

    count_up[(1,)](torch.tensor([3], dtype=torch.int32), torch.zeros(1))
    compiled.clear()
    return compiled
