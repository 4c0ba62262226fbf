"""The streams' product with a connection's weight, and the last pass of its backward.

The weight is [ROWS, n*D], and a tile has BR of its rows. Up to 4 streams, one tile has them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import dot, fetch, put
from mhc.backends.triton.tiles import ceil_div, launch, power_of_two, span

COLUMNS = 128  # of the weight in one tile of backward; forward takes a fraction of that
PIECE = 2048  # Columns that one program sums: wide streams fill the GPU even with few tokens.
PROGRAMS = 512  # Backward splits the tokens until it has about this many programs,
FEWEST_TOKENS = 128  # or each has this few. Every split costs a copy of the weight's gradient.


def project(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`v @ weight.T` [pieces, T, ROWS] and `sum(v^2)` [pieces, T], each yet to be summed over its pieces."""
    tokens, (rows, width) = len(x), weight.shape
    # Loads at a width that is no multiple of 16 are not vectorised, and a wide tile's addresses would spill.
    columns = COLUMNS // (8 if _ieee(x) or width % 16 else 2)
    pieces, shape = ceil_div(width, PIECE), {"BR": _row_tile(rows), "BT": 64, "BD": columns}
    products, squares = weight.new_empty(pieces, tokens, rows), weight.new_empty(pieces, tokens)
    grid = ceil_div(tokens, shape["BT"]) * ceil_div(rows, shape["BR"]), pieces
    launch(project_kernel, grid, x, weight, products, squares, tokens, width, ROWS=rows, PIECE=PIECE, **shape)
    return products, squares


def project_backward(
    x: Tensor,
    weight: Tensor,
    dh: Tensor,
    dmixed: Tensor | None,
    pre: Tensor,
    res: Tensor,
    dproduct: Tensor,
    dnorm: Tensor,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and weight, from one pass over x. `dproduct` [T, ROWS] is that of `v @ weight.T`.

    `dx[i] = dproduct @ weight[i] + dnorm * x[i] + pre[i] * dh + sum_j res[i, j] * dmixed[j]`
    """
    (tokens, _, dim), shape = x.shape, _backward_tile(x, len(weight))
    tiles = ceil_div(dim, shape["BD"]) * ceil_div(len(weight), shape["BR"])
    each = max(ceil_div(tokens, ceil_div(PROGRAMS, tiles) * shape["BT"]) * shape["BT"], FEWEST_TOKENS)
    dx, dweights = x.new_empty(x.shape), weight.new_empty(ceil_div(tokens, each), *weight.shape)
    tensors = x, weight, dh, dmixed, pre, res, dproduct, dnorm, dx, dweights
    launch(project_backward_kernel, (tiles, len(dweights)), *tensors, tokens, each, dim, **shape)
    return dx, dweights.sum(0)


def _backward_tile(x: Tensor, rows: int) -> dict[str, int]:
    """A program takes most of a multiprocessor's registers, so it hides latency by loading STAGES tiles at once."""
    n, padded = x.shape[1], power_of_two(x.shape[1])
    shape = {"N": n, "NP": padded, "ROWS": rows, "BR": _row_tile(rows), "BT": 16, "num_warps": 8}
    columns = COLUMNS // 2 if _ieee(x) else COLUMNS
    stages = 3 if rows < shape["BR"] else 2 if rows == shape["BR"] else 1  # With a full tile of rows, 3 spill.
    return {**shape, "BD": max(columns // padded, 16), "STAGES": stages}


def _row_tile(rows: int) -> int:
    return 16 if rows <= 16 else 32


def _ieee(x: Tensor) -> bool:
    return x.dtype == torch.float32


@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    x,
    weight,
    products,
    squares,
    tokens,
    width,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
    BR: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
):
    ROW_TILES: tl.constexpr = (ROWS + BR - 1) // BR
    row_tile, piece = tl.program_id(0) % ROW_TILES, tl.program_id(1)
    t, r = span(tl.program_id(0) // ROW_TILES, BT)[:, None], span(row_tile, BR)[None, :]
    product, square = tl.zeros((BT, BR), tl.float32), tl.zeros((BT, BD), tl.float32)
    for start in range(0, tl.minimum(PIECE, width - piece * PIECE), BD):
        d = piece * PIECE + start + tl.arange(0, BD)
        v = tl.load(x + t * width + d[None, :], (t < tokens) & (d[None, :] < width), other=0.0)
        w = fetch(weight + r * width + d[:, None], (r < ROWS) & (d[:, None] < width))
        product = dot(v, w, product, x.dtype.element_ty)
        square += v.to(tl.float32) * v.to(tl.float32)
    at = piece.to(tl.int64) * tokens + t
    tl.store(products + at * ROWS + r, product, (t < tokens) & (r < ROWS))
    if row_tile == 0:
        tl.store(squares + at, tl.sum(square, 1, keep_dims=True), t < tokens)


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
    dx,
    dweights,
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
    row_tile, first_column = tl.program_id(0) % ROW_TILES, tl.program_id(0) // ROW_TILES * BD
    split, r = tl.program_id(1).to(tl.int64), span(row_tile, BR)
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
        if ROW_TILES == 1 or start // BT % ROW_TILES == row_tile:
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
            put(dx + at, total, mask)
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
