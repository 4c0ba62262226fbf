"""The streams' matmul with a connection's weight: alone, or in the pass that writes the streams.

The weight is [ROWS, n*D], and a tile has BR of its rows. With 16-bit streams the matmul runs on tensor cores, and each
fp32 number goes in as two bf16 halves, side by side. PARTS is then 2, and otherwise 1.
"""

# Triton builds a tuple by adding to an empty one, whose type cannot be declared.
# mypy: disable-error-code="assignment, misc"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton import fragments
from mhc.backends.triton.arithmetic import dot, fetch, half, narrow, put
from mhc.backends.triton.fragments import add_halves, low_at, number_at, side_by_side, tile_column, tile_rows, to_matmul
from mhc.backends.triton.streams import coefficients_of, streams_of
from mhc.backends.triton.tiles import ALIGNMENT, ceil_div, launch, span, within
from mhc.backends.triton.tuning import Tile, tuned

ROW_TILE = 32
FUSED_STREAMS = 4
PIECE = 2048  # Columns that one program sums: wide streams fill the GPU even with few tokens.


def fuses(x: Tensor, weight: Tensor) -> bool:
    """Whether a thread has the registers for all streams and rows at once. It needs more if it cannot load 16 bytes."""
    return x.shape[1] <= FUSED_STREAMS and len(weight) <= ROW_TILE and x.shape[2] * x.element_size() % ALIGNMENT == 0


def parts(dtype: torch.dtype) -> int:
    return 1 if dtype == torch.float32 else 2


def new_operand(x: Tensor, length: int, rows: int) -> Tensor:
    """For `length` lines of `rows` fp32 numbers that meet the streams x in a matmul: whole tiles, and in halves."""
    dtype = torch.float32 if x.dtype == torch.float32 else torch.bfloat16
    return x.new_empty(length, ceil_div(rows, ROW_TILE) * ROW_TILE * parts(x.dtype), dtype=dtype)


def stream_sizes(x: Tensor, weight: Tensor, *_: Any) -> tuple[Any, ...]:
    return x.dtype, x.shape[1], x.shape[2], len(weight)


def constants(dtype: torch.dtype, rows: int) -> Tile:
    return {"ROWS": rows, "BR": ROW_TILE, "PARTS": parts(dtype)}


def _operand(x: Tensor, weight: Tensor) -> Tensor:
    """The weight, transposed. Splitting it once spares every program the work, and lets it be loaded ahead."""
    rows, width = weight.shape
    out = new_operand(x, width, rows)
    grid = ceil_div(width, 2 * fragments.WIDTH), ceil_div(rows, ROW_TILE)
    launch(operand_kernel, grid, weight, out, width, BD=2 * fragments.WIDTH, **constants(x.dtype, rows))
    return out


def _flat_tiles(dtype: torch.dtype, n: int, dim: int, rows: int) -> list[Tile]:
    # Loads at a width that is no multiple of 16 are not vectorised, and a wide tile's addresses would spill.
    columns = fragments.WIDTH // 2 if dtype == torch.float32 or n * dim % 16 else 2 * fragments.WIDTH
    return [{**constants(dtype, rows), "BT": 16 * warps, "BD": columns, "num_warps": warps} for warps in (4, 8)]


@tuned(_flat_tiles, stream_sizes)
def project(shape: Tile, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`v @ weight.T` [pieces, T, ROWS] and `sum(v^2)` [pieces, T], each yet to be summed over its pieces."""
    tokens, (rows, width) = len(x), weight.shape
    pieces = ceil_div(width, PIECE)
    products, squares = weight.new_empty(pieces, tokens, rows), weight.new_empty(pieces, tokens)
    grid = ceil_div(tokens, shape["BT"]) * ceil_div(rows, ROW_TILE), pieces
    launch(project_kernel, grid, x, _operand(x, weight), products, squares, tokens, width, PIECE=PIECE, **shape)
    return products, squares


def _writing_tiles(dtype: torch.dtype, n: int, dim: int, rows: int) -> list[Tile]:
    shape = {**constants(dtype, rows), "N": n, "DIM": dim, "BT": 32 * parts(dtype)}
    stages = (2,) if dtype == torch.float16 else (3, 2)  # fp16 also keeps a TF32 copy in shared memory.
    return [{**shape, "BD": fragments.WIDTH * parts(dtype) // 2, "STAGES": each} for each in stages]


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

    Without y nothing is written, and x itself is projected. Without `pre` there is no sum. Only for sizes that `fuses`.
    """
    (tokens, _, dim), piece = x.shape, PIECE // FUSED_STREAMS
    pieces = ceil_div(dim, piece)
    products, squares = weight.new_empty(pieces, tokens, len(weight)), weight.new_empty(pieces, tokens)
    written, h = None if y is None else x.new_empty(x.shape), None if pre is None else x.new_empty(tokens, dim)
    tensors = x, _operand(x, weight), y, post, res, pre, products, squares, written, h
    launch(write_project_kernel, (ceil_div(tokens, shape["BT"]), pieces), *tensors, tokens, PIECE=piece, **shape)
    return products, squares, written, h


@triton.jit
def operand_kernel(weight, out, width, ROWS: tl.constexpr, BR: tl.constexpr, PARTS: tl.constexpr, BD: tl.constexpr):
    d, k = span(tl.program_id(0), BD)[:, None], span(tl.program_id(1), BR * PARTS)[None, :]
    values = fetch(weight + number_at(k, PARTS) * width + d, (number_at(k, PARTS) < ROWS) & (d < width))
    if PARTS == 2:
        values = half(values, low_at(k) == 1)
    tl.store(out + d * tl.cdiv(ROWS, BR) * BR * PARTS + k, values, d < width)


@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    x,
    operand,
    products,
    squares,
    tokens,
    width,
    ROWS: tl.constexpr,
    BR: tl.constexpr,
    PARTS: tl.constexpr,
    PIECE: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
):
    ROW_TILES: tl.constexpr = (ROWS + BR - 1) // BR
    own_rows, piece = tl.program_id(0) % ROW_TILES, tl.program_id(1)
    t, k = span(tl.program_id(0) // ROW_TILES, BT)[:, None], span(own_rows, BR * PARTS)[None, :]
    product, square = tl.zeros((BT, BR * PARTS), tl.float32), tl.zeros((BT, BD), tl.float32)
    for start in range(0, tl.minimum(PIECE, width - piece * PIECE), BD):
        d = piece * PIECE + start + tl.arange(0, BD)
        v = tl.load(x + t * width + d[None, :], (t < tokens) & (d[None, :] < width), other=0.0)
        w = tl.load(operand + d[:, None].to(tl.int64) * (ROW_TILES * BR * PARTS) + k, d[:, None] < width, other=0.0)
        product = dot(v, w, product)
        square += v.to(tl.float32) * v.to(tl.float32)
    at, r = piece.to(tl.int64) * tokens + t, span(own_rows, BR)[None, :]
    tl.store(products + at * ROWS + r, add_halves(product, PARTS), (t < tokens) & (r < ROWS))
    if own_rows == 0:
        tl.store(squares + at, tl.sum(square, 1, keep_dims=True), t < tokens)


@triton.jit(do_not_specialize=["tokens"])
def write_project_kernel(
    x,
    operand,
    y,
    post,
    res,
    pre,
    products,
    squares,
    written,
    h,
    tokens,
    N: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BR: tl.constexpr,
    PARTS: tl.constexpr,
    PIECE: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program has PIECE columns of every stream of BT tokens. Each stream is a tile [BT, BD] of its own."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    piece, first = tl.program_id(1), tl.program_id(0).to(tl.int64) * BT
    t = first + tl.arange(0, BT)[:, None]
    live = t < tokens
    if y is not None:
        posts, mixing = coefficients_of(post, t, live, N), coefficients_of(res, t, live, N * N)
    if pre is not None:
        pres = coefficients_of(pre, t, live, N)
    # The matmul sums over the streams' tiles side by side.
    k = tl.arange(0, (2 if N == 2 else 4) * BD)[:, None]
    stream, column = k // BD, tile_column(k % BD) if PARTS == 2 else k % BD
    weights = operand + (stream * DIM + column).to(tl.int64) * (BR * PARTS) + tl.arange(0, BR * PARTS)[None, :]
    product, square = tl.zeros((BT, BR), tl.float32), tl.zeros((BT, 4), tl.float32)
    for step in tl.range(0, tl.minimum(PIECE, DIM - piece * PIECE), BD, num_stages=STAGES):
        start = piece * PIECE + step
        d = start + tl.arange(0, BD)[None, :]
        mask = live & within(d, DIM, BD)
        w = tl.load(
            weights + start.to(tl.int64) * (BR * PARTS), (stream < N) & within(start + column, DIM, BD), other=0.0
        )
        streams = streams_of(x, t, d, mask, DIM, N)
        if y is not None:
            branch = fetch(y + t * DIM + d, mask)
        summed, tiles = tl.zeros((BT, BD), tl.float32), ()
        for j in tl.static_range(N):
            if y is None:
                v = streams[j]
            else:
                total = posts[j] * branch
                for i in tl.static_range(N):
                    total += mixing[i * N + j] * streams[i].to(tl.float32)
                v = narrow(total, DTYPE)
                tl.store(written + (t * N + j) * DIM + d, v, mask)
            wide = v.to(tl.float32)
            square += tl.sum(tl.reshape(wide * wide, (BT, 4, BD // 4)), 2)  # within each of a row's 4 threads
            if pre is not None:
                summed += pres[j] * wide
            tiles += (to_matmul(v) if PARTS == 2 else v,)
        if pre is not None:
            put(h + t * DIM + d, summed, mask)
        joined = side_by_side(tiles[0], tiles[1])
        if N > 2:
            joined = side_by_side(joined, side_by_side(tiles[2], tiles[3] if N == 4 else tl.zeros_like(tiles[2])))
        # Adding here waits for the matmul. Left running, it has been reported to read registers that were reused.
        product += add_halves(dot(joined, w, tl.zeros((BT, BR * PARTS), tl.float32)), PARTS)
    place = piece.to(tl.int64) * tokens
    tl.store(squares + place + t, tl.sum(square, 1, keep_dims=True), live)
    if PARTS == 2:
        t = first + tile_rows(BT)[:, None]
    r = tl.arange(0, BR)[None, :]
    tl.store(products + (place + t) * ROWS + r, product, (t < tokens) & (r < ROWS))
