"""Checks on flash-attn that need no GPU. A wrong backend spoils gradients while rewards look normal."""

from __future__ import annotations

import os
from typing import Any

from ..dists import Dist, installed
from ..evidence import gather
from ..vocabulary import Status
from .binaries import judge_targets, target_sets
from .model import NO_ARCH, Expected, Result, describe
from .stack import gpu_target

SWITCH = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
REINSTALL = 'Set `flash-attn = "triton"` in the recipe, on a base whose Triton is 3.2 to 3.8.'


def _backend(expected: Expected) -> tuple[str, Dist | None]:
    dist = installed().get("flash-attn")
    if dist is None:
        return "absent", None
    files = dist.files()
    evidence = gather(files, expected.rules)
    if evidence.rocm:
        return "compiled", dist
    if evidence.cuda:
        return "cuda", dist
    return (
        "triton"
        if any(path.endswith("/flash_attn_triton_amd/interface_fa.py") for path in files)
        else "?"
    ), dist


def backend_is_usable(expected: Expected) -> Result:
    backend, dist = _backend(expected)
    switch = os.environ.get(SWITCH)
    if dist is None:
        if expected.needs_flash_attn:
            return Result(
                Status.FAILED, f"flash-attn is not installed, and the recipe needs it. {REINSTALL}"
            )
        return Result(Status.NOT_CHECKED, "flash-attn is not installed")
    if backend == "cuda":
        return Result(Status.FAILED, f"{dist} is a CUDA build. {REINSTALL}")
    if backend == "?":
        return Result(
            Status.NOT_CHECKED,
            f"{dist} has a layout that we do not know; `rocmimg-check --gpu` tests it",
        )
    if backend == "compiled":
        if not expected.arch:
            return NO_ARCH
        result = judge_targets(
            target_sets(dist, [], expected) or {str(dist): None}, expected.arch, expected
        )
        if switch == "TRUE" and result.status != Status.FAILED:
            return Result(
                Status.WARNING,
                f"{dist} is compiled, but {SWITCH}=TRUE bypasses its kernels. Unset it.",
            )
        return result
    if switch != "TRUE":
        state = "is not set" if switch is None else f"is {switch!r}"
        return Result(
            Status.FAILED,
            f"{dist} has only its Triton backend, and {SWITCH} {state}. Set it to exactly TRUE in ENV.",
        )
    try:
        from flash_attn import flash_attn_varlen_func  # noqa: F401
    except Exception as error:
        if os.environ.get("FLASH_ATTENTION_TRITON_AMD_AUTOTUNE", "").lower() in (
            "1",
            "true",
            "yes",
        ):
            return Result(
                Status.NOT_CHECKED,
                "with FLASH_ATTENTION_TRITON_AMD_AUTOTUNE set, importing needs a GPU",
            )
        return Result(Status.FAILED, f"{dist} does not import: {describe(error)}. {REINSTALL}")
    return Result(Status.PASSED, f"{dist} imports with its Triton-AMD backend")


def known_limits(expected: Expected) -> list[Result]:
    backend, dist = _backend(expected)
    if backend != "triton" or dist is None or not dist.version.startswith("2.8.3"):
        return []
    return [
        Result(
            Status.WARNING,
            f"the Triton backend of {dist} silently ignores sliding windows and softcap",
        )
    ]


def compiles(expected: Expected) -> list[Result]:
    return _on_cpu(expected, interpret=False)


def keeps_sequences_apart(expected: Expected) -> list[Result]:
    return _on_cpu(expected, interpret=True)


def _on_cpu(expected: Expected, interpret: bool) -> list[Result]:
    backend, dist = _backend(expected)
    if backend != "triton":
        return []
    if not expected.arch and not interpret:
        return [NO_ARCH]
    # The `flash-attn` check judges the switch; this one is about the kernels.
    os.environ.update(
        {
            SWITCH: "TRUE",
            "FLASH_ATTENTION_TRITON_AMD_AUTOTUNE": "0",
            "TRITON_INTERPRET": str(int(interpret)),
        }
    )
    try:
        compiled = _pretend_gpu(expected.arch or "gfx942", interpret)
    except Exception as error:
        how = (
            "Triton's interpreter (which before 3.7 needs numpy below 2.4)"
            if interpret
            else "Triton without a GPU"
        )
        return [
            Result(Status.NOT_CHECKED, f"{how} fails on a trivial kernel here: {describe(error)}")
        ]
    from . import packed

    try:
        from flash_attn import flash_attn_interface

        for operator in vars(flash_attn_interface).values():
            if type(operator).__name__ == "CustomOpDef":  # registered for GPU tensors only
                operator.register_kernel("cpu")(operator._init_fn)
        found = packed.run_flash_attn("cpu")
    except Exception as error:
        action = "run" if interpret else f"compile for {expected.arch}"
        return [
            Result(
                Status.FAILED,
                f"the varlen kernels of {dist} do not {action}: {describe(error)}. {REINSTALL}",
            )
        ]
    if interpret:
        return [packed.judge(found, str(dist))]
    names = {kernel.name for kernel in compiled if kernel.asm["hsaco"]}
    if len(names) < 2:
        return [
            Result(
                Status.FAILED,
                f"{dist} did not launch both a forward and a backward kernel. {REINSTALL}",
            )
        ]
    return [
        Result(
            Status.PASSED,
            f"{len(names)} varlen forward and backward kernels compile for {expected.arch}",
        )
    ]


def _pretend_gpu(arch: str, interpret: bool) -> list[Any]:
    """Make launches interpret, or compile into the returned list. Raises if that trick fails on our own kernel."""
    import torch
    import triton

    class Driver:
        def get_current_target(self) -> Any:
            return gpu_target(arch)

        def get_active_torch_device(self) -> Any:
            return torch.device("cpu")

        def get_current_device(self) -> int:
            return 0

        def get_current_stream(self, device: int = 0) -> int:
            return 0

        def get_benchmarker(self) -> Any:
            return lambda *_, **__: [1.0] * 3

    torch.set_num_threads(1)
    triton.runtime.driver.set_active(Driver())
    compiled: list[Any] = []
    if not interpret:
        launch = triton.JITFunction.run

        def compile_only(function: Any, *arguments: Any, **options: Any) -> Any:
            compiled.append(launch(function, *arguments, **options | {"warmup": True}))
            return compiled[-1]

        triton.JITFunction.run = compile_only
    from .kernels import count_up

    count_up[(1,)](torch.tensor([3], dtype=torch.int32), torch.zeros(1))
    compiled.clear()
    return compiled
