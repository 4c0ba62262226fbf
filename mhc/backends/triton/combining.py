"""Summing each token's rows, and the gradients of that.

Nothing checks `dest` on a GPU, since that would wait for it. So an entry past the last row counts as -1.
"""

import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import fetch, put
from mhc.backends.triton.padding import clear_unowned
from mhc.backends.triton.tiles import all_tiles, launch, own_tile, row_blocks, row_sizes, row_tiles, span
from mhc.backends.triton.tuning import Tile, tuned


@tuned(row_tiles, row_sizes)
def combine(shape: Tile, rows: Tensor, dest: Tensor, weights: Tensor) -> Tensor:
    (count, dim), (tokens, top_k) = rows.shape, dest.shape
    out, grid = rows.new_empty(tokens, dim), all_tiles(tokens, dim, shape)
    launch(combine_kernel, grid, rows, dest, weights, out, tokens, count, dim, TOP_K=top_k, **shape)
    return out


@tuned(row_tiles, row_sizes)
def combine_backward(shape: Tile, grad: Tensor, rows: Tensor, dest: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    (count, dim), slots = rows.shape, dest.numel()
    drows, dweights, owner = rows.new_empty(rows.shape), weights.new_empty(weights.shape), dest.new_full((count,), -1)
    tensors = grad, rows, dest, weights, drows, dweights, owner
    launch(combine_backward_kernel, row_blocks(slots, shape), *tensors, slots, count, dim, TOP_K=dest.shape[1], **shape)
    clear_unowned(drows, owner)
    return drows, dweights


@triton.jit(do_not_specialize=["tokens", "count"])
def combine_kernel(
    rows, dest, weights, out, tokens, count, dim, TOP_K: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    t, d = own_tile(dim, BT, BD)
    t, d = t[:, None], d[None, :]
    total = tl.zeros((BT, BD), tl.float32)
    for j in range(TOP_K):
        row = tl.load(dest + t * TOP_K + j, t < tokens, other=-1).to(tl.int64)
        kept = (row >= 0) & (row < count)
        total += fetch(weights + t * TOP_K + j, kept) * fetch(rows + row * dim + d, kept & (d < dim))
    put(out + t * dim + d, total, (t < tokens) & (d < dim))


@triton.jit(do_not_specialize=["slots", "count"])
def combine_backward_kernel(
    grad,
    rows,
    dest,
    weights,
    drows,
    dweights,
    owner,
    slots,
    count,
    dim,
    TOP_K: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
):
    """A token's slots are neighbours, so all but the first find its gradient in the cache."""
    slot = span(tl.program_id(0), BT)[:, None]
    row = tl.load(dest + slot, slot < slots, other=-1).to(tl.int64)
    kept = (row >= 0) & (row < count)
    weight, product = fetch(weights + slot, kept), tl.zeros((BT, BD), tl.float32)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, :]
        mask = kept & (d < dim)
        dout = fetch(grad + slot // TOP_K * dim + d, mask)
        product += dout * fetch(rows + row * dim + d, mask)
        put(drows + row * dim + d, weight * dout, mask)
    tl.store(dweights + slot, tl.sum(product, 1, keep_dims=True), slot < slots)
    tl.store(owner + row, slot.to(tl.int32), kept)
