"""The last pass of a read's backward, with the backward of the write before it. Names are as in `projection`.

    dx[i]   = dproduct @ weight[i] + dnorm * x[i] + pre[i] * dh + sum_j res[i, j] * dmixed[j]
    dweight = dproduct.T @ v
    dy      = sum_j post[j] * dx[j]
    dpost   = dx[j] . y

`dproduct`, the gradient of `v @ weight.T`, comes as a `new_operand`. A program owns BD columns of every stream, and
walks along the tokens. With sizes that `fuses`, it sums dweight on the way. Otherwise that takes a pass of its own.
"""

# Triton builds a tuple by adding to an empty one, whose type cannot be declared.
# mypy: disable-error-code="assignment"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton import fragments
from mhc.backends.triton.arithmetic import dot, fetch, half, narrow, put
from mhc.backends.triton.fragments import add_halves, in_tile_order, low_at, number_at, sides, tile_column
from mhc.backends.triton.projection import ROW_TILE, constants, fuses, parts, stream_sizes
from mhc.backends.triton.streams import coefficients_of, streams_of
from mhc.backends.triton.sums import sum_shares
from mhc.backends.triton.tiles import ceil_div, launch, power_of_two, span, within
from mhc.backends.triton.tuning import Tile, tuned

PROGRAMS = 1024  # The tokens are split until there are about this many programs,
FEWEST_TOKENS = 128  # or each has this few. Every split costs a copy of the weight's gradient.


def _tiles(dtype: torch.dtype, n: int, dim: int, rows: int) -> list[Tile]:
    shape = {**constants(dtype, rows), "N": n, "DIM": dim, "NP": power_of_two(n), "BD": fragments.WIDTH}
    return [{**shape, "BT": 16 * parts(dtype), "num_stages": stages} for stages in (2, 3)]


def _tokens_each(tokens: int, programs_across: int, shape: Tile) -> int:
    blocks = ceil_div(tokens, ceil_div(PROGRAMS, programs_across) * shape["BT"])
    return max(blocks * shape["BT"], FEWEST_TOKENS)


@tuned(_tiles, stream_sizes)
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
    dbiases: Tensor,
    dscales: Tensor,
) -> tuple[Any, ...]:
    """The gradients of x, weight, bias and scale, and of the y and post that x was written with, if given."""
    tokens, n, dim = x.shape
    # A tensor that is not given has no tokens, so one build of the kernel serves every call.
    branch, post = (x.new_empty(0, dim), weight.new_empty(0, n)) if y is None or post is None else (y, post)
    dmixed = x.new_empty(0, n, dim) if dmixed is None else dmixed
    across, fused = ceil_div(dim, shape["BD"]), fuses(x, weight)
    each = _tokens_each(tokens, across, shape)
    splits = ceil_div(tokens, each)
    dx, dy, dposts = x.new_empty(x.shape), branch.new_empty(branch.shape), weight.new_empty(across, len(branch), n)
    dweights = weight.new_empty(splits, *weight.shape) if fused else _weight_gradient(x, weight, dproduct)
    tensors = (
        x,
        weight,
        dh,
        dmixed,
        pre,
        res,
        dproduct,
        dnorm,
        branch,
        post,
        dx,
        dweights if fused else None,
        dy,
        dposts,
    )
    launch(project_backward_kernel, (across, splits), *tensors, tokens, len(dmixed), len(branch), each, **shape)
    dweight, dpost, dbias, dscale = sum_shares(dweights, dposts, dbiases, dscales)
    return dx, dweight, dbias, dscale, *((None, None) if y is None else (dy, dpost))


def _weight_gradient(x: Tensor, weight: Tensor, dproduct: Tensor) -> Tensor:
    """[splits, ROWS, n*D], yet to be summed over the splits of the tokens."""
    tokens, (rows, width) = len(x), weight.shape
    shape = {**constants(x.dtype, rows), "BT": 16 * parts(x.dtype), "BD": 2 * fragments.WIDTH}
    across = ceil_div(width, shape["BD"]) * ceil_div(rows, ROW_TILE)
    each = _tokens_each(tokens, across, shape)
    dweights = weight.new_empty(ceil_div(tokens, each), rows, width)
    launch(weight_gradient_kernel, (across, len(dweights)), x, dproduct, dweights, tokens, each, width, **shape)
    return dweights


# Stored 4 bytes a thread, dposts stays with the threads that summed it.
@triton.jit(
    do_not_specialize=["tokens", "mixed_tokens", "written_tokens", "each"], do_not_specialize_on_alignment=["dposts"]
)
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
    mixed_tokens,
    written_tokens,
    each,
    N: tl.constexpr,
    DIM: tl.constexpr,
    NP: tl.constexpr,
    ROWS: tl.constexpr,
    BR: tl.constexpr,
    PARTS: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
):
    ROW_TILES: tl.constexpr = (ROWS + BR - 1) // BR
    BK: tl.constexpr = BR * PARTS
    first_column, split = tl.program_id(0) * BD, tl.program_id(1)
    d, k, j = first_column + tl.arange(0, BD)[None, :], tl.arange(0, BK)[None, :], tl.arange(0, NP)[None, :]
    inside = within(d, DIM, BD)
    dposts += tl.program_id(0).to(tl.int64) * written_tokens * N
    if dweights is not None:
        w, dws = _weight_tile(weight, 0, 0, first_column, NP, N, DIM, ROWS, BR, PARTS, BD), ()
        for _ in tl.static_range(N):
            dws += (tl.zeros((BD, BR), tl.float32),)
    for start in range(split * each, tl.minimum(split * each + each, tokens), BT):
        block = start + tl.arange(0, BT)[:, None]
        live, mixed, written, t = block < tokens, block < mixed_tokens, block < written_tokens, block.to(tl.int64)
        grad, branch = fetch(dh + t * DIM + d, live & inside), fetch(y + t * DIM + d, written & inside)
        grads = streams_of(dmixed, t, d, mixed & inside, DIM, N)
        sources = grad, grads, branch, fetch(dnorm + t, live), dx + t * (N * DIM) + d, live & inside, j
        sums = tl.zeros((BT, BD), tl.float32), tl.zeros((BT, NP), tl.float32)
        if dweights is not None:
            streams, factors, summed = streams_of(x, t, d, live & inside, DIM, N), (), ()
            for i in tl.static_range(N):  # No load can be moved ahead of a store, so all come first.
                factors += (_factors(pre, res, post, t, i, live, written, N),)
            dz = tl.trans(tl.load(dproduct + t * BK + k, live, other=0.0))
            for i in tl.static_range(N):
                halves = dot(dz, streams[i], tl.zeros((BK, BD), tl.float32))
                summed += (dws[i] + add_halves(tl.trans(halves), PARTS),)
            dws = summed
            products = sides(_through_weight(dproduct, w, start, 0, tokens, ROW_TILES, PARTS, BT))
            if NP == 4:
                products = sides(products[0]) + sides(products[1])
            for i in tl.static_range(N):
                sums = _finish_stream(i, products[i], streams[i], factors[i], sources, sums, N, DIM, PARTS)
        else:
            for i in range(N):
                product = tl.zeros((BT, BD), tl.float32)
                for own_rows in tl.range(ROW_TILES, num_stages=1):
                    w = _weight_tile(weight, i, own_rows, first_column, 1, N, DIM, ROWS, BR, PARTS, BD)
                    product += _through_weight(dproduct, w, start, own_rows, tokens, ROW_TILES, PARTS, BT)
                stream = tl.load(x + (t * N + i) * DIM + d, live & inside, other=0.0)
                factors = _factors(pre, res, post, t, i, live, written, N)
                sums = _finish_stream(i, product, stream, factors, sources, sums, N, DIM, PARTS)
        put(dy + t * DIM + d, sums[0], written & inside)
        tl.store(dposts + t * N + j, sums[1], written & (j < N))
    if dweights is not None:
        for i in tl.static_range(N):
            at = dweights + (split.to(tl.int64) * ROWS * N + i) * DIM
            _store_weight_tile(at, dws[i], 0, first_column, DIM, N * DIM, ROWS)


@triton.jit
def _weight_tile(
    weight,
    first_stream,
    own_rows,
    first_column,
    STREAMS: tl.constexpr,
    N: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BR: tl.constexpr,
    PARTS: tl.constexpr,
    BD: tl.constexpr,
):
    """[BR * PARTS, STREAMS * BD]: the streams side by side, and the low halves below the high ones."""
    k, column = tl.arange(0, BR * PARTS)[:, None], tl.arange(0, STREAMS * BD)[None, :]
    r, i = (own_rows * BR + k % BR).to(tl.int64), first_stream + column // BD
    d = first_column + (tile_column(column % BD) if PARTS == 2 else column % BD)
    tile = fetch(weight + (r * N + i) * DIM + d, (r < ROWS) & (i < N) & (d < DIM))
    if PARTS == 2:
        tile = half(tile, k >= BR)
    return tile


@triton.jit
def _through_weight(
    dproduct, w, start, own_rows, tokens, ROW_TILES: tl.constexpr, PARTS: tl.constexpr, BT: tl.constexpr
):
    """`dproduct @ w` for BT tokens and a `_weight_tile`. A token's halves are two rows, which meet both of w's."""
    BK: tl.constexpr = w.shape[0]
    line, k = tl.arange(0, BT * PARTS)[:, None], tl.arange(0, BK)[None, :]
    t = start + number_at(line, PARTS)
    if PARTS == 2:
        k = k // 8 % (BK // 16) * 16 + low_at(line) * 8 + k % 8  # `entry_of` row k % BR, in a vectorised form
    dz = tl.load(dproduct + (t.to(tl.int64) * ROW_TILES + own_rows) * BK + k, t < tokens, other=0.0)
    product = dot(dz, w, tl.zeros((BT * PARTS, w.shape[1]), tl.float32))
    return tl.trans(add_halves(tl.trans(product), PARTS))


@triton.jit
def _factors(pre, res, post, t, i, live, written, N: tl.constexpr):
    """Stream i's pre, row of res, and post."""
    row = coefficients_of(res, t * N + i, live, N)
    return fetch(pre + t * N + i, live), row, fetch(post + t * N + i, written)


@triton.jit
def _finish_stream(i, product, stream, factors, sources, sums, N: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr):
    """Store dx[i], given its matmul. Returns `sums`, which are dy and these columns' share of dpost, with its terms."""
    grad, grads, branch, norm, dx, mask, j = sources
    pre, res, post = factors
    if PARTS == 2:
        product = in_tile_order(product)
    total = product + norm * stream.to(tl.float32) + pre * grad
    for other in tl.static_range(N):
        total += res[other] * grads[other].to(tl.float32)
    rounded = narrow(total, dx.dtype.element_ty)
    tl.store(dx + i * DIM, rounded, mask)
    total = rounded.to(tl.float32)
    dpost = tl.where(j == i, tl.sum(total * branch, 1, keep_dims=True), sums[1])
    return sums[0] + post * total, dpost


@triton.jit
def _store_weight_tile(out, tile, own_rows, first_column, columns, width, ROWS: tl.constexpr):
    """`tile` [BD, BR] is transposed, and the rows of `out` lie `width` apart."""
    d, r = first_column + tl.arange(0, tile.shape[0])[:, None], span(own_rows, tile.shape[1])[None, :]
    tl.store(out + r * width + d, tile, (r < ROWS) & (d < columns))


@triton.jit(do_not_specialize=["tokens", "each"])
def weight_gradient_kernel(
    x,
    dproduct,
    dweights,
    tokens,
    each,
    width,
    ROWS: tl.constexpr,
    BR: tl.constexpr,
    PARTS: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
):
    ROW_TILES: tl.constexpr = (ROWS + BR - 1) // BR
    own_rows, first_column, split = tl.program_id(0) % ROW_TILES, tl.program_id(0) // ROW_TILES * BD, tl.program_id(1)
    d, k = first_column + tl.arange(0, BD)[None, :], span(own_rows, BR * PARTS)[None, :]
    dw = tl.zeros((BD, BR * PARTS), tl.float32)
    for start in range(split * each, tl.minimum(split * each + each, tokens), BT):
        t = (start + tl.arange(0, BT)[:, None]).to(tl.int64)
        v = tl.load(x + t * width + d, (t < tokens) & (d < width), other=0.0)
        dw = dot(tl.trans(v), tl.load(dproduct + t * (ROW_TILES * BR * PARTS) + k, t < tokens, other=0.0), dw)
    at = dweights + split.to(tl.int64) * ROWS * width
    _store_weight_tile(at, add_halves(dw, PARTS), own_rows, first_column, width, width, ROWS)
