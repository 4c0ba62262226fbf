"""Weighted sums of the streams, and their gradients. Each kernel passes over its tensors once.

A tile is [NP, BT, BD]. With the streams first, a thread holds all of them for its columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import fetch, put
from mhc.backends.triton.tiles import all_tiles, launch, own_tile, power_of_two, row_blocks, row_sizes, span, tile
from mhc.backends.triton.tuning import Tile, tuned


def _tiles(dtype: torch.dtype, n: int, dim: int) -> list[Tile]:
    """In the first two a warp spans the tile's width, 16 bytes a thread, so sums along it need no shared memory."""
    warp, padded = 32 * 16 // dtype.itemsize, power_of_two(n)
    size = 16 * warp // max(padded, 4)
    shapes = tile(dim, size, warp), tile(dim, 2 * size, warp) | {"num_warps": 8}, tile(dim, size, 4 * warp)
    return [{"N": n, "NP": padded, **shape} for shape in shapes]


@tuned(_tiles, row_sizes)
def write(shape: Tile, x: Tensor, y: Tensor, post: Tensor, res: Tensor) -> Tensor:
    (tokens, _, dim), out = x.shape, x.new_empty(x.shape)
    launch(write_kernel, all_tiles(tokens, dim, shape), x, y, post, res, out, tokens, dim, **shape)
    return out


@tuned(_tiles, row_sizes)
def write_backward(shape: Tile, grad: Tensor, y: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, _, dim), dy, dpost = grad.shape, y.new_empty(y.shape), post.new_empty(post.shape)
    launch(collapse_kernel, row_blocks(tokens, shape), grad, post, y, dy, dpost, tokens, dim, **shape)
    return dy, dpost


@tuned(_tiles, row_sizes)
def mix_backward(shape: Tile, grad: Tensor, x: Tensor, res: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, _, dim), dx, dres = x.shape, x.new_empty(x.shape), res.new_empty(res.shape)
    launch(overlap_kernel, row_blocks(tokens, shape), x, grad, None, None, res, dx, None, dres, tokens, dim, **shape)
    return dx, dres


@tuned(_tiles, row_sizes)
def collapse(shape: Tile, x: Tensor, pre: Tensor) -> Tensor:
    """`sum_i pre[i] * x[i]`: [T, D]."""
    tokens, _, dim = x.shape
    h = x.new_empty(tokens, dim)
    launch(collapse_kernel, row_blocks(tokens, shape), x, pre, None, h, None, tokens, dim, **shape)
    return h


@tuned(_tiles, row_sizes)
def overlaps(shape: Tile, x: Tensor, dh: Tensor, dmixed: Tensor | None, dres: Tensor | None) -> tuple[Tensor, Tensor]:
    """pre's gradient [T, n], and res's whole gradient [T, n, n]: `dres` plus what comes through the mixing."""
    (tokens, n, dim), grid = x.shape, row_blocks(len(x), shape)
    dpre, whole = x.new_empty(tokens, n, dtype=torch.float32), x.new_empty(tokens, n, n, dtype=torch.float32)
    launch(overlap_kernel, grid, x, dmixed, dh, dres, None, None, dpre, whole, tokens, dim, **shape)
    return dpre, whole


@triton.jit(do_not_specialize=["tokens"])
def write_kernel(
    x, y, post, res, out, tokens, dim, N: tl.constexpr, NP: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    t, d = own_tile(dim, BT, BD)
    j, t, d = tl.arange(0, NP)[:, None, None], t[None, :, None], d[None, None, :]
    lines, plane = (j < N) & (t < tokens), (t < tokens) & (d < dim)
    total = fetch(post + t * N + j, lines) * fetch(y + t * dim + d, plane)
    for i in tl.static_range(N):
        total += fetch(res + (t * N + i) * N + j, lines) * fetch(x + (t * N + i) * dim + d, plane)
    put(out + (t * N + j) * dim + d, total, lines & plane)


@triton.jit(do_not_specialize=["tokens"])
def collapse_kernel(
    x, weights, y, out, products, tokens, dim, N: tl.constexpr, NP: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    """`out = sum_i weights[i] * x[i]`; and, if y is given, `products[i] = x[i] . y`."""
    i, t = tl.arange(0, NP)[:, None, None], span(tl.program_id(0), BT)[None, :, None]
    lines = (i < N) & (t < tokens)
    weight = fetch(weights + t * N + i, lines)
    product = tl.zeros((NP, BT, 1), tl.float32)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, None, :]
        plane = (t < tokens) & (d < dim)
        streams = fetch(x + (t * N + i) * dim + d, lines & plane)
        put(out + t * dim + d, tl.sum(weight * streams, 0, keep_dims=True), plane)
        if y is not None:
            product += tl.sum(streams * fetch(y + t * dim + d, plane), 2, keep_dims=True)
    if y is not None:
        tl.store(products + t * N + i, product, lines)


@triton.jit(do_not_specialize=["tokens"])
def overlap_kernel(
    x,
    dmixed,
    dh,
    dres_given,
    res,
    dx,
    dpre,
    dres,
    tokens,
    dim,
    N: tl.constexpr,
    NP: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
):
    """`dres[i, j] = dres_given[i, j] + x[i] . dmixed[j]`, `dpre[i] = x[i] . dh`, `dx[i] = sum_j res[i, j] * dmixed[j]`.

    A term or a result is left out where one of its tensors is None.
    """
    i, t = tl.arange(0, NP)[:, None, None], span(tl.program_id(0), BT)[None, :, None]
    column, lines = tl.arange(0, NP)[None, None, :], (i < N) & (t < tokens)
    with_dh, with_mixed = tl.zeros((NP, BT, 1), tl.float32), tl.zeros((NP, BT, NP), tl.float32)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, None, :]
        plane = (t < tokens) & (d < dim)
        streams = fetch(x + (t * N + i) * dim + d, lines & plane)
        if dh is not None:
            with_dh += tl.sum(streams * fetch(dh + t * dim + d, plane), 2, keep_dims=True)
        if dmixed is not None:
            unmixed = tl.zeros((NP, BT, BD), tl.float32)
            for j in tl.static_range(N):
                grad = fetch(dmixed + (t * N + j) * dim + d, plane)
                with_mixed += tl.where(column == j, tl.sum(streams * grad, 2, keep_dims=True), 0.0)
                if dx is not None:
                    unmixed += fetch(res + (t * N + i) * N + j, lines) * grad
            if dx is not None:
                put(dx + (t * N + i) * dim + d, unmixed, lines & plane)
    if dh is not None:
        tl.store(dpre + t * N + i, with_dh, lines)
    at, mask = (t * N + i) * N + column, lines & (column < N)
    if dres_given is not None:
        with_mixed += fetch(dres_given + at, mask)
    tl.store(dres + at, with_mixed, mask)
