"""The router's matmuls, on tensor cores at fp32's precision, with no fp32 copy of bf16 tokens.

An fp32 number is the sum of three bf16 ones, and the product of two bf16 numbers is exact in fp32. Each dot has an
accumulator of its own, which keeps the small terms, and avoids chained dots, which have been miscompiled for Blackwell.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import narrow, plain_dot, put
from mhc.backends.triton.tiles import ceil_div, launch, span

TILE = {"BM": 64, "BN": 64, "BK": 32}
# The pieces of an fp32 `a` lie in registers, which Triton 3.6 overwrites while Hopper's asynchronous matmul still reads
# them. That instruction needs 64 rows, so this tile gets the synchronous one.
SPLIT_TILE = {"BM": 32, "BN": 64, "BK": 32, "num_stages": 2}  # A third stage spills.
DEPTH = 2048  # the most terms that one program adds, as the weight's gradient has few tiles and a term for each token


def wide_matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    (rows, depth), columns, over_tokens = a.shape, b.shape[1], _transposed(a)
    parts, tile = ceil_div(depth, DEPTH) if over_tokens else 1, SPLIT_TILE if a.dtype == torch.float32 else TILE
    out = a.new_empty(parts, rows, columns, dtype=torch.float32 if over_tokens else dtype)
    grid = (ceil_div(rows, tile["BM"]) * ceil_div(columns, tile["BN"]) * parts,)
    numbers = rows, columns, depth, DEPTH if over_tokens else depth
    layout = {"A_TRANSPOSED": over_tokens, "B_TRANSPOSED": _transposed(b)}
    launch(wide_matmul_kernel, grid, a, b, out, *numbers, *_widths(a, b), **layout, **tile)
    return out.sum(0).to(dtype) if over_tokens else out[0]


def _transposed(matrix: Tensor) -> bool:
    """By its strides: the transpose of one token is contiguous too, and would get a kernel that was not checked."""
    return matrix.stride(1) != 1


def _widths(*matrices: Tensor) -> list[int]:
    """The length of each one's rows in memory, which is never the number of tokens."""
    return [matrix.shape[0 if _transposed(matrix) else 1] for matrix in matrices]


@triton.jit(do_not_specialize=["rows", "depth"])
def wide_matmul_kernel(
    a, b, out, rows, columns, depth, reach, a_width, b_width,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Each part of `out` [parts, rows, columns] sums `reach` terms."""
    across, down = tl.cdiv(columns, BN), tl.cdiv(rows, BM)
    part = (tl.program_id(0) // (across * down)).to(tl.int64)
    m, n = span(tl.program_id(0) // across % down, BM)[:, None], span(tl.program_id(0) % across, BN)[None, :]
    large, small, third = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for block in range(tl.cdiv(tl.minimum(reach, depth - part * reach), BK)):
        k = part * reach + span(block, BK)
        if A_TRANSPOSED:
            left = tl.load(a + k[None, :] * a_width + m, (k[None, :] < depth) & (m < a_width), other=0.0)
        else:
            left = tl.load(a + m * a_width + k[None, :], (m < rows) & (k[None, :] < a_width), other=0.0)
        if B_TRANSPOSED:
            right = tl.load(b + n * b_width + k[:, None], (n < columns) & (k[:, None] < b_width), other=0.0)
        else:
            right = tl.load(b + k[:, None] * b_width + n, (k[:, None] < depth) & (n < b_width), other=0.0)
        left_high, left_middle, left_low = _pieces(left)
        right_high, right_middle, right_low = _pieces(right)
        large = plain_dot(left_high, right_high, large)
        if left.dtype.is_fp32() and right.dtype.is_fp32():  # 16 bits of each, for a result that is rounded to 8
            small, third = plain_dot(left_middle, right_high, small), plain_dot(left_high, right_middle, third)
        elif left.dtype.is_fp32():
            small, third = plain_dot(left_middle, right, small), plain_dot(left_low, right, third)
        elif right.dtype.is_fp32():
            small, third = plain_dot(left, right_middle, small), plain_dot(left, right_low, third)
    put(out + (part * rows + m) * columns + n, large + (small + third), (m < rows) & (n < columns))


@triton.jit
def _pieces(values):
    high = narrow(values, tl.bfloat16)
    rest = values.to(tl.float32) - high.to(tl.float32)
    middle = narrow(rest, tl.bfloat16)
    return high, middle, narrow(rest - middle.to(tl.float32), tl.bfloat16)
