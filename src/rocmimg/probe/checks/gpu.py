"""Checks that need a GPU. An exception in one fails it, with the traceback's last lines."""

from __future__ import annotations

import tempfile
from datetime import timedelta
from typing import Any

import torch

from ..dists import installed
from ..vocabulary import Status
from . import packed
from .model import Expected, Result

SUSPECT = "Compare the host's amdgpu driver with the image's ROCm, and try another node."


def devices_match(expected: Expected) -> Result:
    if not torch.cuda.is_available():
        fix = "Start the container with /dev/kfd, /dev/dri and their groups; `rocmimg doctor` examines the host."
        return Result(Status.FAILED, f"--gpu was asked for, but torch finds no GPU. {fix}")
    devices = [
        torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())
    ]
    archs = sorted(
        {getattr(device, "gcnArchName", device.name).partition(":")[0] for device in devices}
    )
    if expected.arch and archs != [expected.arch]:
        return Result(
            Status.FAILED,
            f"the image is for {expected.arch}, the GPUs are {', '.join(archs)}. Use their image.",
        )
    return Result(Status.PASSED, f"{len(devices)} x {', '.join(archs)}")


def _compare(what: str, found: Any, wanted: Any) -> Result:
    error = float(
        ((found.float().cpu() - wanted).abs().max() / wanted.abs().max()).nan_to_num(torch.inf)
    )
    if error < 1e-2:
        return Result(Status.PASSED, f"{what} matches the CPU (relative error {error:.1e})")
    return Result(
        Status.FAILED, f"{what} differs from the CPU (relative error {error:.1e}). {SUSPECT}"
    )


def _matrix(side: int) -> Any:
    torch.manual_seed(0)
    return torch.randn(side, side).half()


def matmul(expected: Expected) -> Result:
    matrix, count = _matrix(512), torch.cuda.device_count()
    products = torch.stack(
        [(matrix.cuda(index) @ matrix.cuda(index)).cpu() for index in range(count)]
    )
    return _compare(
        f"an fp16 matmul on {count} device(s)", products, matrix.float() @ matrix.float()
    )


def triton_launch(expected: Expected) -> Result:
    from .kernels import SIDE, square_matrix

    matrix, product = _matrix(SIDE), torch.zeros(SIDE, SIDE, device="cuda")
    square_matrix[(1,)](matrix.cuda(), product)
    return _compare("a Triton kernel", product, matrix.float() @ matrix.float())


def torch_compile(expected: Expected) -> Result:
    def layer(values: Any) -> Any:
        return (values.sin() * values + 1).softmax(-1)

    values = _matrix(256).float()
    return _compare(
        "a torch.compile function",
        torch.compile(layer, fullgraph=True)(values.cuda()),
        layer(values),
    )


def flash_attention(expected: Expected) -> Result:
    dist = installed().get("flash-attn")
    if dist is None:
        return Result(Status.NOT_CHECKED, "flash-attn is not installed")
    return packed.judge(packed.run_flash_attn("cuda"), str(dist))


def reduce_on_rank(rank: int, size: int, store: str, backend: str) -> None:
    from torch import distributed

    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    distributed.init_process_group(backend, f"file://{store}", timedelta(seconds=180), size, rank)
    values = torch.full((1 << 20,), rank + 1.0, device=device)
    distributed.all_reduce(values)
    if not bool((values == size * (size + 1) / 2).all()):
        raise ValueError(f"rank {rank} got a wrong sum. {SUSPECT}")
    distributed.destroy_process_group()


def reduce_across(size: int, backend: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (size, f"{scratch}/store", backend)
        torch.multiprocessing.start_processes(
            reduce_on_rank, arguments, nprocs=size, start_method="spawn"
        )


def all_reduce(expected: Expected) -> Result:
    count = torch.cuda.device_count()
    if count < 2:
        return Result(Status.NOT_CHECKED, "an all-reduce needs two or more GPUs")
    reduce_across(count, "nccl")  # torch's name for RCCL
    return Result(Status.PASSED, f"an all-reduce over {count} devices gives the right sum")
