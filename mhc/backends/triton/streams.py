"""Weighted sums of the streams, and their gradients. Each kernel passes over its tensors once.

Each stream is a tile [BT, BD] of its own, so a thread holds all of them for its columns, and sums over the streams
need no shared memory.
"""

# Triton builds a tuple by adding to an empty one, whose type cannot be declared.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import fetch, put
from mhc.backends.triton.tiles import all_tiles, launch, own_tile, power_of_two, row_blocks, row_sizes, span, tile
from mhc.backends.triton.tuning import Tile, tuned


def _tiles(dtype: torch.dtype, n: int, dim: int) -> list[Tile]:
    """A warp spans the tile's width, 16 bytes a thread, so sums along it need no shared memory either."""
    warp = 32 * 16 // dtype.itemsize
    return [{"N": n, **tile(dim, warps * warp, warp), "num_warps": warps} for warps in (4, 8)]


def _overlap_tiles(dtype: torch.dtype, n: int, dim: int) -> list[Tile]:
    warp, padded = 32 * 16 // dtype.itemsize, power_of_two(n)
    size = 4 * warp // max(padded, 4)
    return [{"N": n, "NP": padded, **tile(dim, warps * size, warp), "num_warps": warps} for warps in (4, 8)]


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


@tuned(_overlap_tiles, row_sizes)
def mix_backward(shape: Tile, grad: Tensor, x: Tensor, res: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, _, dim), dx, dres = x.shape, x.new_empty(x.shape), res.new_empty(res.shape)
    launch(overlap_kernel, row_blocks(tokens, shape), x, grad, None, res, dx, None, dres, tokens, dim, **shape)
    return dx, dres


@tuned(_tiles, row_sizes)
def collapse(shape: Tile, x: Tensor, pre: Tensor) -> Tensor:
    """`sum_i pre[i] * x[i]`: [T, D]."""
    tokens, _, dim = x.shape
    h = x.new_empty(tokens, dim)
    launch(collapse_kernel, row_blocks(tokens, shape), x, pre, None, h, None, tokens, dim, **shape)
    return h


@tuned(_overlap_tiles, row_sizes)
def overlaps(shape: Tile, x: Tensor, dh: Tensor, dmixed: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """pre's gradient [T, n], and what comes to res [T, n, n] through the mixing, if anything does."""
    tokens, n, dim = x.shape
    dpre = x.new_empty(tokens, n, dtype=torch.float32)
    dres = None if dmixed is None else dpre.new_empty(tokens, n, n)
    launch(overlap_kernel, row_blocks(tokens, shape), x, dmixed, dh, None, None, dpre, dres, tokens, dim, **shape)
    return dpre, dres


@triton.jit
def streams_of(x, t, d, mask, dim, N: tl.constexpr):
    """From x [T, N, dim], a tuple of N tiles, in x's dtype."""
    first, tiles = x + t * (N * dim) + d, ()
    for i in tl.static_range(N):
        tiles += (tl.load(first + i * dim, mask, other=0.0),)
    return tiles


@triton.jit
def coefficients_of(values, t, live, COUNT: tl.constexpr):
    """From values [T, COUNT], a tuple of COUNT columns [BT, 1]."""
    columns = ()
    for i in tl.static_range(COUNT):
        columns += (fetch(values + t * COUNT + i, live),)
    return columns


@triton.jit(do_not_specialize=["tokens"])
def write_kernel(x, y, post, res, out, tokens, dim, N: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr):
    t, d = own_tile(dim, BT, BD)
    t, d = t[:, None], d[None, :]
    live, mask = t < tokens, (t < tokens) & (d < dim)
    streams, branch = streams_of(x, t, d, mask, dim, N), fetch(y + t * dim + d, mask)
    for j in tl.range(N, loop_unroll_factor=min(N, 4)):
        total = fetch(post + t * N + j, live) * branch
        for i in tl.static_range(N):
            total += fetch(res + (t * N + i) * N + j, live) * streams[i].to(tl.float32)
        put(out + (t * N + j) * dim + d, total, mask)


@triton.jit(do_not_specialize=["tokens"])
def collapse_kernel(x, weights, y, out, products, tokens, dim, N: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr):
    """`out = sum_i weights[i] * x[i]`; and, if y is given, `products[i] = x[i] . y`."""
    t = span(tl.program_id(0), BT)[:, None]
    live = t < tokens
    factors, sums = coefficients_of(weights, t, live, N), _no_sums(BT, N)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, :]
        mask = live & (d < dim)
        streams, total = streams_of(x, t, d, mask, dim, N), tl.zeros((BT, BD), tl.float32)
        if y is not None:
            sums = _add_overlaps(sums, streams, fetch(y + t * dim + d, mask))
        for i in tl.static_range(N):
            total += factors[i] * streams[i].to(tl.float32)
        put(out + t * dim + d, total, mask)
    if y is not None:
        for i in tl.static_range(N):
            tl.store(products + t * N + i, sums[i], live)


@triton.jit
def _no_sums(BT: tl.constexpr, N: tl.constexpr):
    sums = ()
    for _ in tl.static_range(N):
        sums += (tl.zeros((BT, 1), tl.float32),)
    return sums


@triton.jit
def _add_overlaps(sums, streams, other):
    added = ()
    for i in tl.static_range(len(sums)):
        added += (sums[i] + tl.sum(streams[i].to(tl.float32) * other, 1, keep_dims=True),)
    return added


@triton.jit(do_not_specialize=["tokens"])
def overlap_kernel(
    x,
    dmixed,
    dh,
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
    """`dres[i, j] = x[i] . dmixed[j]`, `dpre[i] = x[i] . dh`, `dx[i] = sum_j res[i, j] * dmixed[j]`.

    A result is left out where one of its tensors is None. Here one tile [NP, BT, BD] has all of x's streams.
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
    if dmixed is not None:
        tl.store(dres + (t * N + i) * N + column, with_mixed, lines & (column < N))
