"""Adding up the shares of a connection's gradients that its programs leave: in one launch, and in a fixed order."""

import math

import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import fetch
from mhc.backends.triton.tiles import ceil_div, launch, span

TILE = 2048
WIDE, NARROW = 512, 8  # columns of a tile, for few shares of many numbers, and for many shares of few


def sum_shares(dweights: Tensor, dposts: Tensor, dbiases: Tensor, dscales: Tensor) -> list[Tensor]:
    """Each one's sum over its first axis."""
    sums, arguments, programs = [], [], 0
    for shares, columns in (dbiases, NARROW), (dscales, NARROW), (dposts, WIDE), (dweights, WIDE):  # slowest first
        size = math.prod(shares.shape[1:])
        sums.append(shares.new_empty(shares.shape[1:]))
        arguments += [shares, sums[-1], len(shares), size]
        programs += ceil_div(size, columns)
    launch(sums_kernel, (programs,), *arguments, TILE=TILE, WIDE=WIDE, NARROW=NARROW)
    dbias, dscale, dpost, dweight = sums
    return [dweight, dpost, dbias, dscale]


@triton.jit(do_not_specialize=[f"{name}_{number}" for name in "abcd" for number in ("count", "size")])
def sums_kernel(
    a, a_sum, a_count, a_size,
    b, b_sum, b_count, b_size,
    c, c_sum, c_count, c_size,
    d, d_sum, d_count, d_size,
    TILE: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    block = _sum_block(tl.program_id(0), a, a_sum, a_count, a_size, TILE // NARROW, NARROW)
    block = _sum_block(block, b, b_sum, b_count, b_size, TILE // NARROW, NARROW)
    block = _sum_block(block, c, c_sum, c_count, c_size, TILE // WIDE, WIDE)
    _sum_block(block, d, d_sum, d_count, d_size, TILE // WIDE, WIDE)


@triton.jit
def _sum_block(block, shares, out, count, size, BT: tl.constexpr, BD: tl.constexpr):
    """Sum this block of columns, if `shares` [count, size] has it. Returns its place among the next tensors' blocks."""
    blocks = tl.cdiv(size, BD).to(tl.int32)
    if (block >= 0) & (block < blocks):
        d, total = span(block, BD)[None, :], tl.zeros((BT, BD), tl.float32)
        for step in range(tl.cdiv(count, BT)):
            share = span(step, BT)[:, None]
            total += fetch(shares + share * size + d, (share < count) & (d < size))
        tl.store(out + d, tl.sum(total, 0, keep_dims=True), d < size)
    return block - blocks
