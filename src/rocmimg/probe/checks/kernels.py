"""Small Triton kernels of our own. Imported only in a check's process."""

# mypy: allow-untyped-decorators, allow-untyped-defs
import triton
import triton.language as tl

SIDE = 32


@triton.jit
def square_matrix(source, target):
    """Multiply a 32 by 32 matrix with itself, which takes the GPU's matrix instructions."""
    offsets = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    matrix = tl.load(source + offsets)
    tl.store(target + offsets, tl.dot(matrix, matrix))


@triton.jit
def count_up(limit, target):
    """Count in a loop whose bound is read from memory, as attention kernels do."""
    total = 0.0
    for _ in range(tl.load(limit)):
        total += 1.0
    tl.store(target, total)
