"""SwiGLU, in one pass each way."""

import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import fetch, put
from mhc.backends.triton.tiles import all_tiles, launch, own_tile, row_blocks, row_sizes, row_tiles, span
from mhc.backends.triton.tuning import Tile, tuned


@tuned(lambda dtype, width: row_tiles(dtype, width // 2, widest=256), row_sizes)
def swiglu(shape: Tile, pre: Tensor, limit: float | None) -> Tensor:
    rows, dim = len(pre), pre.shape[1] // 2
    out = pre.new_empty(rows, dim)
    launch(swiglu_kernel, all_tiles(rows, dim, shape), pre, out, rows, dim, _as_float(limit), **shape)
    return out


@tuned(lambda dtype, dim: row_tiles(dtype, dim, widest=256), row_sizes)
def swiglu_backward(
    shape: Tile, grad: Tensor, pre: Tensor, weights: Tensor, limit: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    rows, dim = grad.shape
    results = pre.new_empty(pre.shape), pre.new_empty(rows, dim), weights.new_empty(rows)
    grid = row_blocks(rows, shape)
    launch(swiglu_backward_kernel, grid, grad, pre, weights, *results, rows, dim, _as_float(limit), **shape)
    return results


def _as_float(limit: float | None) -> float | None:
    return None if limit is None else float(limit)


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(pre, out, rows, dim, limit, BT: tl.constexpr, BD: tl.constexpr):
    r, d = own_tile(dim, BT, BD)
    r, d = r[:, None], d[None, :]
    at, mask = 2 * r * dim + d, (r < rows) & (d < dim)
    gate, up = _clamped(fetch(pre + at, mask), fetch(pre + at + dim, mask), limit)
    put(out + r * dim + d, gate * tl.sigmoid(gate) * up, mask)


@triton.jit(do_not_specialize=["rows"])
def swiglu_backward_kernel(
    grad, pre, weights, dpre, out, dweights, rows, dim, limit, BT: tl.constexpr, BD: tl.constexpr
):
    r = span(tl.program_id(0), BT)[:, None]
    weight, product = fetch(weights + r, r < rows), tl.zeros((BT, BD), tl.float32)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, :]
        at, mask = 2 * r * dim + d, (r < rows) & (d < dim)
        dout, free_gate, free_up = fetch(grad + r * dim + d, mask), fetch(pre + at, mask), fetch(pre + at + dim, mask)
        gate, up = _clamped(free_gate, free_up, limit)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        hidden, dhidden = silu * up, dout * weight
        dgate, dup = dhidden * up * (sigmoid + silu * (1 - sigmoid)), dhidden * silu
        if limit is not None:
            dgate *= (free_gate <= limit).to(tl.float32)
            dup *= (tl.abs(free_up) <= limit).to(tl.float32)
        put(dpre + at, dgate, mask)
        put(dpre + at + dim, dup, mask)
        put(out + r * dim + d, hidden * weight, mask)
        product += dout * hidden
    tl.store(dweights + r, tl.sum(product, 1, keep_dims=True), r < rows)


@triton.jit
def _clamped(gate, up, limit):
    if limit is not None:  # Unlike a minimum, a comparison lets NaN through.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate, up
