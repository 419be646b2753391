"""Runs flash-attn on packed sequences, and measures it against plain attention. For the CPU and the GPU alike."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from ..vocabulary import Status
from .model import Result

CUTS = (0, 5, 42, 192)  # the last sequence spans two kernel blocks
QUERY_HEADS, KEY_HEADS, HEAD_SIZE = 4, 2, 128
# Right kernels are within 3e-3 of the reference, and over 2 away from one that leaks.
TOLERANCE = 1e-2


def inputs() -> list[Any]:
    """Query, key, value and the output's gradient. Triton's interpreter gets bf16 silently wrong, hence fp16."""
    torch.manual_seed(0)
    return [
        torch.randn(CUTS[-1], n, HEAD_SIZE).half()
        for n in (QUERY_HEADS, KEY_HEADS, KEY_HEADS, QUERY_HEADS)
    ]


def run_flash_attn(device: str) -> list[Any]:
    from flash_attn import flash_attn_varlen_func

    *operands, gradient = (tensor.to(device) for tensor in inputs())
    operands = [tensor.requires_grad_() for tensor in operands]
    cuts = torch.tensor(CUTS, dtype=torch.int32, device=device)
    longest = max(end - start for start, end in itertools.pairwise(CUTS))
    output = flash_attn_varlen_func(*operands, cuts, cuts, longest, longest, causal=True)
    return [
        tensor.detach().float().cpu()
        for tensor in (output, *torch.autograd.grad(output, operands, gradient))
    ]


def reference(cuts: tuple[int, ...]) -> list[Any]:
    *operands, gradient = (tensor.float() for tensor in inputs())
    query, key, value = (tensor.requires_grad_() for tensor in operands)
    sequence = torch.bucketize(torch.arange(CUTS[-1]), torch.tensor(cuts), right=True)
    visible = (sequence[:, None] == sequence[None, :]).tril()
    keys, values = (
        tensor.repeat_interleave(QUERY_HEADS // KEY_HEADS, dim=1) for tensor in (key, value)
    )
    scores = torch.einsum("qhd,khd->hqk", query, keys) / HEAD_SIZE**0.5
    output = torch.einsum(
        "hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), values
    )
    return [output.detach(), *torch.autograd.grad(output, operands, gradient)]


def judge(found: list[Any], name: str) -> Result:
    def distance(cuts: tuple[int, ...]) -> float:
        gaps = [
            (ours - theirs).abs().nan_to_num(torch.inf).max()
            for ours, theirs in zip(found, reference(cuts), strict=True)
        ]
        return float(max(gaps))

    error, from_leaky = distance(CUTS), distance((0, CUTS[-1]))
    if error < TOLERANCE < from_leaky:
        return Result(
            Status.PASSED,
            f"forward and backward keep packed sequences apart (error {error:.1e}, {from_leaky:.1f} from a leak)",
        )
    fault = (
        "lets packed sequences attend to each other"
        if from_leaky <= TOLERANCE
        else "is wrong on packed sequences"
    )
    fix = 'Reinstall an unmodified one, as `flash-attn = "triton"` does.'
    return Result(Status.FAILED, f"{name} {fault} (error {error:.1e}, limit {TOLERANCE}). {fix}")
