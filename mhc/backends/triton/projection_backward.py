"""The last pass of a read's backward, with the backward of the write before it. Tiles are as in `projection`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import dot, fetch, narrow, put
from mhc.backends.triton.projection import row_tile, stream_sizes, stream_tile
from mhc.backends.triton.tiles import ceil_div, launch, span
from mhc.backends.triton.tuning import Tile, tuned

PROGRAMS = 512  # The tokens are split until there are about this many programs,
FEWEST_TOKENS = 128  # or each has this few. Every split costs a copy of the weight's gradient.


def _tiles(dtype: torch.dtype, n: int, dim: int, rows: int, writes: bool) -> list[Tile]:
    """A program takes most of a multiprocessor's registers, so it hides latency by loading STAGES tiles at once."""
    stages = 3 if rows < row_tile(rows) else 2 if rows == row_tile(rows) else 1  # With a full tile of rows, 3 spill.
    shapes = (8, 1, stages), (8, 1, max(stages - 1, 1)), (4, 2, stages)
    return [stream_tile(dtype, n, rows, 16, warps, narrower) | {"STAGES": each} for warps, narrower, each in shapes]


@tuned(_tiles, lambda x, weight, y, *_: (*stream_sizes(x, weight), y is not None))
def project_backward(
    shape: Tile,
    x: Tensor,
    weight: Tensor,
    y: Tensor | None,
    post: Tensor | None,
    dh: Tensor,
    dmixed: Tensor | None,
    pre: Tensor,
    res: Tensor,
    dproduct: Tensor,
    dnorm: Tensor,
) -> tuple[Any, ...]:
    """From one pass over x, the gradients of x and weight, and of the y and post that x was written with, if given.

    `dproduct` [T, ROWS] is the gradient of `v @ weight.T`, and
    `dx[i] = dproduct @ weight[i] + dnorm * x[i] + pre[i] * dh + sum_j res[i, j] * dmixed[j]`.
    """
    tokens, n, dim = x.shape
    across = ceil_div(dim, shape["BD"])
    tiles = across * ceil_div(len(weight), shape["BR"])
    each = max(ceil_div(tokens, ceil_div(PROGRAMS, tiles) * shape["BT"]) * shape["BT"], FEWEST_TOKENS)
    dx, dweights = x.new_empty(x.shape), weight.new_empty(ceil_div(tokens, each), *weight.shape)
    dy, dposts = (None, None) if y is None else (y.new_empty(y.shape), weight.new_empty(across, tokens, n))
    tensors = x, weight, dh, dmixed, pre, res, dproduct, dnorm, y, post, dx, dweights, dy, dposts
    launch(project_backward_kernel, (tiles, len(dweights)), *tensors, tokens, each, dim, **shape)
    return dx, dweights.sum(0), dy, None if dposts is None else dposts.sum(0)


@triton.jit(do_not_specialize=["tokens", "each"])
def project_backward_kernel(
    x,
    weight,
    dh,
    dmixed,
    pre,
    res,
    dproduct,
    dnorm,
    y,
    post,
    dx,
    dweights,
    dy,
    dposts,
    tokens,
    each,
    dim,
    N: tl.constexpr,
    NP: tl.constexpr,
    ROWS: tl.constexpr,
    BR: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program owns BD columns of every stream, and `each` tokens. It sums BR rows of the weight's gradient."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    ROW_TILES: tl.constexpr = (ROWS + BR - 1) // BR
    own_rows, first_column = tl.program_id(0) % ROW_TILES, tl.program_id(0) // ROW_TILES * BD
    split, r = tl.program_id(1).to(tl.int64), span(own_rows, BR)
    # The products see the columns as one axis of NP * BD; the mixing sees them as [NP, BD].
    flat = tl.arange(0, NP * BD)[None, :]
    columns, inside = flat // BD * dim + first_column + flat % BD, (flat // BD < N) & (first_column + flat % BD < dim)
    i, d = tl.arange(0, NP)[None, :, None], first_column + tl.arange(0, BD)[None, None, :]
    own, own_mask = r[:, None] * N * dim + columns, (r[:, None] < ROWS) & inside
    w, dw = fetch(weight + own, own_mask), tl.zeros((BR, NP * BD), tl.float32)
    for start in tl.range(0, tl.minimum(each, tokens - split * each).to(tl.int32), BT, num_stages=STAGES):
        block = split * each + start + tl.arange(0, BT)
        t = block[:, None]
        at, mask = t * N * dim + columns, (t < tokens) & inside
        v = tl.load(x + at, mask, other=0.0)
        dz = fetch(dproduct + t * ROWS + r[None, :], (t < tokens) & (r[None, :] < ROWS))
        dw = dot(tl.trans(dz), v, dw, DTYPE)
        # Programs that share these columns take turns at dx.
        if ROW_TILES == 1 or start // BT % ROW_TILES == own_rows:
            total = _through_mixing(dh, dmixed, pre, res, block[:, None, None], i, d, tokens, dim, N)
            total = tl.reshape(total, (BT, NP * BD)) + fetch(dnorm + t, t < tokens) * v.to(tl.float32)
            if ROW_TILES == 1:
                total = dot(dz, w, total, DTYPE)
            else:
                for other_tile in range(ROW_TILES):
                    q = span(other_tile, BR)
                    left = fetch(dproduct + t * ROWS + q[None, :], (t < tokens) & (q[None, :] < ROWS))
                    right = fetch(weight + q[:, None] * N * dim + columns, (q[:, None] < ROWS) & inside)
                    total = dot(left, right, total, DTYPE)
            rounded = narrow(total, DTYPE)
            tl.store(dx + at, rounded, mask)
            if y is not None:
                grad = tl.reshape(rounded, (BT, NP, BD)).to(tl.float32)
                dpost = dposts + (first_column // BD).to(tl.int64) * tokens * N
                _through_write(grad, y, post, dy, dpost, block[:, None, None], i, d, tokens, dim, N)
    tl.store(dweights + split * ROWS * N * dim + own, dw, own_mask)


@triton.jit
def _through_mixing(dh, dmixed, pre, res, t, i, d, tokens, dim, N: tl.constexpr):
    """`pre[i] * dh + sum_j res[i, j] * dmixed[j]`: [BT, NP, BD]."""
    lines, plane = (t < tokens) & (i < N), (t < tokens) & (d < dim)
    total = fetch(pre + t * N + i, lines) * fetch(dh + t * dim + d, plane)
    if dmixed is not None:
        for j in tl.static_range(N):
            total += fetch(res + (t * N + i) * N + j, lines) * fetch(dmixed + (t * N + j) * dim + d, plane)
    return total


@triton.jit
def _through_write(grad, y, post, dy, dpost, t, j, d, tokens, dim, N: tl.constexpr):
    """`dy = sum_j post[j] * grad[j]`, and these columns' share of `dpost[j] = grad[j] . y`."""
    lines, plane = (t < tokens) & (j < N), (t < tokens) & (d < dim)
    put(dy + t * dim + d, tl.sum(fetch(post + t * N + j, lines) * grad, 1, keep_dims=True), plane)
    tl.store(dpost + t * N + j, tl.sum(grad * fetch(y + t * dim + d, plane), 2, keep_dims=True), lines)
