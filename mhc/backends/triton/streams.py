"""Weighted sums of the streams, and their gradients. Each kernel passes over its tensors once.

A tile is [NP, BT, BD]. With the streams first, a thread holds all of them for its columns.
"""

import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import fetch, put
from mhc.backends.triton.tiles import all_tiles, launch, own_tile, power_of_two, row_blocks, span, tile


def write(x: Tensor, y: Tensor, post: Tensor, res: Tensor) -> Tensor:
    (tokens, _, dim), out, shape = x.shape, x.new_empty(x.shape), _tile(x)
    launch(write_kernel, all_tiles(tokens, dim, shape), x, y, post, res, out, tokens, dim, **shape)
    return out


def write_backward(grad: Tensor, y: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, _, dim), shape = grad.shape, _tile(grad)
    dy, dpost = y.new_empty(y.shape), post.new_empty(post.shape)
    launch(collapse_kernel, row_blocks(tokens, shape), grad, post, y, dy, dpost, tokens, dim, **shape)
    return dy, dpost


def mix_backward(grad: Tensor, x: Tensor, res: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, _, dim), shape = x.shape, _tile(x)
    dx, dres = x.new_empty(x.shape), res.new_empty(res.shape)
    launch(overlap_kernel, row_blocks(tokens, shape), x, grad, None, None, res, dx, None, dres, tokens, dim, **shape)
    return dx, dres


def collapse(x: Tensor, pre: Tensor) -> Tensor:
    """`sum_i pre[i] * x[i]`: [T, D]."""
    (tokens, _, dim), shape = x.shape, _tile(x)
    h = x.new_empty(tokens, dim)
    launch(collapse_kernel, row_blocks(tokens, shape), x, pre, None, h, None, tokens, dim, **shape)
    return h


def overlaps(x: Tensor, dh: Tensor, dmixed: Tensor | None, dres: Tensor | None, like: Tensor) -> tuple[Tensor, Tensor]:
    """pre's gradient [T, n], and res's whole gradient [T, n, n]: `dres` plus what comes through the mixing."""
    (tokens, n, dim), shape = x.shape, _tile(x)
    dpre, whole = like.new_empty(tokens, n), like.new_empty(tokens, n, n)
    launch(
        overlap_kernel, row_blocks(tokens, shape), x, dmixed, dh, dres, None, None, dpre, whole, tokens, dim, **shape
    )
    return dpre, whole


def _tile(x: Tensor) -> dict[str, int]:
    """A warp spans a tile's width, 16 bytes a thread, so that sums along it need no shared memory."""
    (_, n, dim), widest = x.shape, 32 * 16 // x.element_size()
    padded = power_of_two(n)
    return {"N": n, "NP": padded, **tile(dim, 16 * widest // max(padded, 4), widest)}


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
