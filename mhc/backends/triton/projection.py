"""The streams' matmul with a connection's weight: alone, or in the pass that writes the streams.

The weight is [ROWS, n*D], and a tile has BR of its rows. Up to 4 streams, one tile has them all.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import dot, fetch, narrow, put
from mhc.backends.triton.tiles import ceil_div, launch, power_of_two, span
from mhc.backends.triton.tuning import Tile, tuned

COLUMNS = 128  # of the weight in a tile that has every stream; fp32 matmuls, which keep more in registers, take half
PIECE = 2048  # Columns that one program sums: wide streams fill the GPU even with few tokens.


def row_tile(rows: int) -> int:
    return 16 if rows <= 16 else 32


def stream_sizes(x: Tensor, weight: Tensor, *_: Any) -> tuple[Any, ...]:
    return x.dtype, x.shape[1], x.shape[2], len(weight)


def stream_tile(dtype: torch.dtype, n: int, rows: int, tokens: int, warps: int, narrower: int = 1) -> Tile:
    """A tile with the same BD columns of every stream."""
    padded, columns = power_of_two(n), COLUMNS // narrower // (2 if dtype == torch.float32 else 1)
    shape = {"BR": row_tile(rows), "BT": tokens, "BD": max(columns // padded, 16), "num_warps": warps}
    return {"N": n, "NP": padded, "ROWS": rows, **shape}


def _flat_tiles(dtype: torch.dtype, n: int, dim: int, rows: int) -> list[Tile]:
    # Loads at a width that is no multiple of 16 are not vectorised, and a wide tile's addresses would spill.
    columns = COLUMNS // (8 if dtype == torch.float32 or n * dim % 16 else 2)
    shapes = (64, columns, 4), (128, columns, 8), (64, 2 * columns, 8)
    return [{"BR": row_tile(rows), "BT": t, "BD": d, "num_warps": warps} for t, d, warps in shapes]


@tuned(_flat_tiles, stream_sizes)
def project(shape: Tile, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`v @ weight.T` [pieces, T, ROWS] and `sum(v^2)` [pieces, T], each yet to be summed over its pieces."""
    tokens, (rows, width) = len(x), weight.shape
    pieces = ceil_div(width, PIECE)
    products, squares = weight.new_empty(pieces, tokens, rows), weight.new_empty(pieces, tokens)
    grid = ceil_div(tokens, shape["BT"]) * ceil_div(rows, shape["BR"]), pieces
    launch(project_kernel, grid, x, weight, products, squares, tokens, width, ROWS=rows, PIECE=PIECE, **shape)
    return products, squares


def _writing_tiles(dtype: torch.dtype, n: int, dim: int, rows: int) -> list[Tile]:
    # One stage: loads ahead would take a buffer of shared memory for each stream and stage.
    tokens = 64 if n <= 8 else 16
    shapes = (tokens, 8), (tokens, 8, 2), (tokens, 4, 2)
    return [stream_tile(dtype, n, rows, *shape) | {"num_stages": 1} for shape in shapes]


@tuned(_writing_tiles, stream_sizes)
def write_project(
    shape: Tile,
    x: Tensor,
    weight: Tensor,
    y: Tensor | None,
    post: Tensor | None,
    res: Tensor | None,
    pre: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """In one pass: `project`'s results for the streams as written; those streams; and their sum weighted by `pre`.

    Without y nothing is written, and x itself is projected. Without `pre` there is no sum.
    """
    (tokens, _, dim), rows, piece = x.shape, len(weight), PIECE // shape["NP"]
    pieces = ceil_div(dim, piece)
    products, squares = weight.new_empty(pieces, tokens, rows), weight.new_empty(pieces, tokens)
    written, h = None if y is None else x.new_empty(x.shape), None if pre is None else x.new_empty(tokens, dim)
    grid = ceil_div(tokens, shape["BT"]) * ceil_div(rows, shape["BR"]), pieces
    tensors = x, weight, y, post, res, pre, products, squares, written, h
    launch(write_project_kernel, grid, *tensors, tokens, dim, PIECE=piece, **shape)
    return products, squares, written, h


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
    own_rows, piece = tl.program_id(0) % ROW_TILES, tl.program_id(1)
    t, r = span(tl.program_id(0) // ROW_TILES, BT)[:, None], span(own_rows, BR)[None, :]
    product, square = tl.zeros((BT, BR), tl.float32), tl.zeros((BT, BD), tl.float32)
    for start in range(0, tl.minimum(PIECE, width - piece * PIECE), BD):
        d = piece * PIECE + start + tl.arange(0, BD)
        v = tl.load(x + t * width + d[None, :], (t < tokens) & (d[None, :] < width), other=0.0)
        w = fetch(weight + r * width + d[:, None], (r < ROWS) & (d[:, None] < width))
        product = dot(v, w, product, x.dtype.element_ty)
        square += v.to(tl.float32) * v.to(tl.float32)
    at = piece.to(tl.int64) * tokens + t
    tl.store(products + at * ROWS + r, product, (t < tokens) & (r < ROWS))
    if own_rows == 0:
        tl.store(squares + at, tl.sum(square, 1, keep_dims=True), t < tokens)


@triton.jit(do_not_specialize=["tokens"])
def write_project_kernel(
    x,
    weight,
    y,
    post,
    res,
    pre,
    products,
    squares,
    written,
    h,
    tokens,
    dim,
    N: tl.constexpr,
    NP: tl.constexpr,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
    BR: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
):
    """A program has PIECE columns of every stream of BT tokens. Of those that share them, the first stores them."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    ROW_TILES: tl.constexpr = (ROWS + BR - 1) // BR
    own_rows, piece = tl.program_id(0) % ROW_TILES, tl.program_id(1)
    block, r = span(tl.program_id(0) // ROW_TILES, BT), span(own_rows, BR)[None, :]
    t, j, flat = block[:, None, None], tl.arange(0, NP)[None, :, None], tl.arange(0, NP * BD)[:, None]
    lines = (t < tokens) & (j < N)
    product, square = tl.zeros((BT, BR), tl.float32), tl.zeros((BT, BD), tl.float32)
    for step in range(0, tl.minimum(PIECE, dim - piece * PIECE), BD):
        start = piece * PIECE + step
        d = start + tl.arange(0, BD)[None, None, :]
        at, plane = (t * N + j) * dim + d, (t < tokens) & (d < dim)
        if y is None:
            v = tl.load(x + at, lines & plane, other=0.0)
        else:
            total = fetch(post + t * N + j, lines) * fetch(y + t * dim + d, plane)
            for i in tl.static_range(N):
                total += fetch(res + (t * N + i) * N + j, lines) * fetch(x + (t * N + i) * dim + d, plane)
            v = narrow(tl.where(lines & plane, total, 0.0), DTYPE)
            tl.store(written + at, v, lines & plane & (own_rows == 0))
        wide = v.to(tl.float32)
        if pre is not None:
            summed = tl.sum(fetch(pre + t * N + j, lines) * wide, 1, keep_dims=True)
            put(h + t * dim + d, summed, plane & (own_rows == 0))
        square += tl.sum(wide * wide, 1)
        inside = (r < ROWS) & (flat // BD < N) & (start + flat % BD < dim)
        w = fetch(weight + (r * N + flat // BD) * dim + start + flat % BD, inside)
        product = dot(tl.reshape(v, (BT, NP * BD)), w, product, DTYPE)
    place, live = piece.to(tl.int64) * tokens + block, block < tokens
    tl.store(products + place[:, None] * ROWS + r, product, live[:, None] & (r < ROWS))
    tl.store(squares + place, tl.sum(square, 1), live & (own_rows == 0))
