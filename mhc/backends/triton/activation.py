"""SwiGLU, in one pass each way. To be quantised, a row is computed again from the cache once its scale is known."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.interface import CODE_DTYPES, LARGEST_CODE
from mhc.backends.triton.arithmetic import fetch, narrow, put
from mhc.backends.triton.quantizing import magnitude, quantized, row_step
from mhc.backends.triton.tiles import all_tiles, launch, own_tile, row_blocks, row_sizes, row_tiles, span
from mhc.backends.triton.tuning import Tile, tuned


def _tiles(dtype: torch.dtype, width: int) -> list[Tile]:
    return row_tiles(dtype, width // 2, widest=256)


@tuned(_tiles, row_sizes)
def swiglu(shape: Tile, pre: Tensor, limit: float | None) -> Tensor:
    rows, dim = len(pre), pre.shape[1] // 2
    out = pre.new_empty(rows, dim)
    launch(swiglu_kernel, all_tiles(rows, dim, shape), pre, out, rows, dim, _as_float(limit), **shape)
    return out


@tuned(_tiles, row_sizes)
def quantized_swiglu(shape: Tile, pre: Tensor, limit: float | None, quant: str) -> tuple[Tensor, Tensor]:
    rows, dim = len(pre), pre.shape[1] // 2
    codes, scales = pre.new_empty(rows, dim, dtype=torch.int8), pre.new_empty(rows, dtype=torch.float32)
    settings = {"QUANT": quant, "LARGEST": LARGEST_CODE[quant], **shape}
    launch(
        quantized_swiglu_kernel, row_blocks(rows, shape), pre, codes, scales, rows, dim, _as_float(limit), **settings
    )
    return codes.view(CODE_DTYPES[quant]), scales


def swiglu_backward(grad: Tensor, pre: Tensor, weights: Tensor, limit: float | None) -> tuple[Tensor, ...]:
    return slot_swiglu_backward(grad, pre, weights, None, limit, "none")


@tuned(
    lambda dtype, width, quant: _tiles(dtype, width),
    lambda _, pre, *rest: (pre.dtype, pre.shape[1], rest[-1] != "none"),
)
def slot_swiglu_backward(
    shape: Tile, grad: Tensor, pre: Tensor, weights: Tensor, order: Tensor | None, limit: float | None, quant: str
) -> tuple[Tensor, ...]:
    rows, dim = grad.shape
    dweights = weights.new_empty(rows) if order is None else torch.zeros_like(weights)  # A slot may have no row.
    results, codes, scales = (pre.new_empty(pre.shape), pre.new_empty(rows, dim), dweights), None, None
    if quant != "none":
        codes, scales = pre.new_empty(pre.shape, dtype=torch.int8), weights.new_empty(rows)
    tensors = grad, pre, weights, order, *results, codes, scales
    settings = {"QUANT": quant, "LARGEST": LARGEST_CODE.get(quant), **shape}
    launch(swiglu_backward_kernel, row_blocks(rows, shape), *tensors, rows, dim, _as_float(limit), **settings)
    return results if codes is None or scales is None else (*results, codes.view(CODE_DTYPES[quant]), scales)


def _as_float(limit: float | None) -> float | None:
    return None if limit is None else float(limit)


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(pre, out, rows, dim, limit, BT: tl.constexpr, BD: tl.constexpr):
    r, d = own_tile(dim, BT, BD)
    r, d = r[:, None], d[None, :]
    put(out + r * dim + d, _hidden(pre, r, d, rows, dim, limit), (r < rows) & (d < dim))


@triton.jit(do_not_specialize=["rows"])
def quantized_swiglu_kernel(
    pre, codes, scales, rows, dim, limit, QUANT: tl.constexpr, LARGEST: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    r, peak = span(tl.program_id(0), BT)[:, None], tl.zeros((BT, BD), tl.int32)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, :]
        peak = tl.maximum(peak, magnitude(_stored(_hidden(pre, r, d, rows, dim, limit), pre)))
    step = row_step(peak, LARGEST)
    tl.store(scales + r, step, r < rows)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, :]
        hidden = _stored(_hidden(pre, r, d, rows, dim, limit), pre)
        tl.store(codes + r * dim + d, quantized(hidden, step, QUANT, LARGEST, tl.int8), (r < rows) & (d < dim))


@triton.jit(do_not_specialize=["rows"])
def swiglu_backward_kernel(
    grad,
    pre,
    weights,
    order,
    dpre,
    out,
    dweights,
    codes,
    scales,
    rows,
    dim,
    limit,
    QUANT: tl.constexpr,
    LARGEST: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
):
    r = span(tl.program_id(0), BT)[:, None]
    slot, live = r, r < rows
    if order is not None:
        slot = tl.load(order + r, live, other=-1).to(tl.int64)
        live = slot >= 0
    weight, product, peak = fetch(weights + slot, live), tl.zeros((BT, BD), tl.float32), tl.zeros((BT, BD), tl.int32)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, :]
        at, mask = 2 * r * dim + d, (r < rows) & (d < dim)
        dout = fetch(grad + r * dim + d, mask)
        dgate, dup, hidden = _gradients(dout * weight, pre + at, dim, mask, limit)
        put(dpre + at, dgate, mask)
        put(dpre + at + dim, dup, mask)
        put(out + r * dim + d, hidden * weight, mask)
        product += dout * hidden
        if codes is not None:
            peak = tl.maximum(peak, tl.maximum(magnitude(_stored(dgate, pre)), magnitude(_stored(dup, pre))))
    tl.store(dweights + slot, tl.sum(product, 1, keep_dims=True), live)
    if codes is not None:
        step = row_step(peak, LARGEST)
        tl.store(scales + r, step, r < rows)
        for start in range(0, dim, BD):
            d = start + tl.arange(0, BD)[None, :]
            at, mask = 2 * r * dim + d, (r < rows) & (d < dim)
            dgate, dup, _ = _gradients(fetch(grad + r * dim + d, mask) * weight, pre + at, dim, mask, limit)
            tl.store(codes + at, quantized(_stored(dgate, pre), step, QUANT, LARGEST, tl.int8), mask)
            tl.store(codes + at + dim, quantized(_stored(dup, pre), step, QUANT, LARGEST, tl.int8), mask)


@triton.jit
def _hidden(pre, r, d, rows, dim, limit):
    at, mask = 2 * r * dim + d, (r < rows) & (d < dim)
    gate, up = _clamped(fetch(pre + at, mask), fetch(pre + at + dim, mask), limit)
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _gradients(dhidden, gates, dim, mask, limit):
    """Those of gate and up, and the hidden values."""
    free_gate, free_up = fetch(gates, mask), fetch(gates + dim, mask)
    gate, up = _clamped(free_gate, free_up, limit)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    dgate, dup = dhidden * up * (sigmoid + silu * (1 - sigmoid)), dhidden * silu
    if limit is not None:
        dgate *= (free_gate <= limit).to(tl.float32)
        dup *= (tl.abs(free_up) <= limit).to(tl.float32)
    return dgate, dup, silu * up


@triton.jit
def _stored(values, like):
    """As they would be after a round trip through `like`'s dtype, which is what other back ends quantise."""
    return narrow(values, like.dtype.element_ty).to(tl.float32)


@triton.jit
def _clamped(gate, up, limit):
    if limit is not None:  # Unlike a minimum, a comparison lets NaN through.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate, up
