"""Dispatch: each token is read and quantised once, as in `quantizing`, and written to all of its rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.interface import CODE_DTYPES, LARGEST_CODE, Bins, Plan
from mhc.backends.triton.arithmetic import fetch
from mhc.backends.triton.padding import SHARE, clear_share
from mhc.backends.triton.quantizing import magnitude, nearest_whole, quantized, row_step
from mhc.backends.triton.sorting import sort_slots
from mhc.backends.triton.tiles import ceil_div, launch, row_tiles, span
from mhc.backends.triton.tuning import Tile, tuned


def dispatch(
    x: Tensor,
    expert_idx: Tensor,
    bins: Bins,
    quant: str,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    dequantize: bool = False,
    plan: Plan | None = None,
) -> tuple[Tensor, Tensor | None, Plan]:
    plan = sort_slots(expert_idx, bins) if plan is None else plan
    rows, scales = scatter(x, quant, expert_idx, bins.start, scale, offset, dequantize, plan)
    return rows, scales, plan


@tuned(lambda dtype, dim, quant: row_tiles(dtype, dim), lambda x, quant, *_: (x.dtype, x.shape[1], quant))
def scatter(
    shape: Tile,
    x: Tensor,
    quant: str,
    expert_idx: Tensor,
    first_expert: int,
    scale: Tensor | None,
    offset: Tensor | None,
    dequantize: bool,
    plan: Plan,
) -> tuple[Tensor, Tensor | None]:
    (tokens, dim), top_k, count = x.shape, expert_idx.shape[1], len(plan.order)
    coded = quant != "none" and not dequantize
    rows = x.new_empty(count, dim, dtype=torch.int8 if coded else x.dtype)
    scales = x.new_empty(count, dtype=torch.float32) if quant in LARGEST_CODE else None
    # Where each expert smooths in its own way, the slots of a token share nothing but their input.
    by_slot = quant in LARGEST_CODE and scale is not None and len(scale) > 1
    sources = tokens * top_k if by_slot else tokens
    tensors = x, plan.dest, plan.order, expert_idx if by_slot else None, scale, offset, rows, scales
    settings = {"QUANT": quant, "LARGEST": LARGEST_CODE.get(quant), "TOP_K": top_k, "enable_fp_fusion": False}
    grid = (max(ceil_div(sources, shape["BT"]), ceil_div(count, SHARE.value)),)
    launch(dispatch_kernel, grid, *tensors, sources, count, dim, first_expert, **settings, **shape)
    return rows.view(CODE_DTYPES[quant]) if coded else rows, scales


@triton.jit(do_not_specialize=["sources", "count", "first_expert"])
def dispatch_kernel(
    x,
    dest,
    order,
    expert_idx,
    scale,
    offset,
    rows,
    scales,
    sources,
    count,
    dim,
    first_expert,
    QUANT: tl.constexpr,
    LARGEST: tl.constexpr,
    TOP_K: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
):
    """A source is a token with TOP_K copies or, if `expert_idx` is given, a slot with one."""
    COPIES: tl.constexpr = TOP_K if expert_idx is None else 1
    source = span(tl.program_id(0), BT)[:, None]
    live = source < sources
    x += source // (TOP_K // COPIES) * dim
    smoothing = 0 * source  # where each source's row of `scale` starts
    if expert_idx is not None:
        live &= tl.load(dest + source, live, other=-1) >= 0
        smoothing = (tl.load(expert_idx + source, live, other=0).to(tl.int64) - first_expert) * dim

    if scales is not None:
        peak = tl.zeros((BT, BD), tl.int32)
        for start in range(0, dim, BD):
            d = start + tl.arange(0, BD)[None, :]
            v = _smoothed(x, scale, smoothing, d, live & (d < dim))
            peak = tl.maximum(peak, magnitude(v))
        step = row_step(peak, LARGEST)
        for copy in range(COPIES):
            row = tl.load(dest + source * COPIES + copy, live, other=-1)
            tl.store(scales + row, step, row >= 0)

    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, :]
        mask = live & (d < dim)
        if QUANT == "none":
            values = tl.load(x + d, mask)
        elif QUANT == "int8-static":
            values = _static_codes(fetch(x + d, mask), tl.load(scale), tl.load(offset))
        else:
            values = quantized(_smoothed(x, scale, smoothing, d, mask), step, QUANT, LARGEST, rows.dtype.element_ty)
        for copy in range(COPIES):
            row = tl.load(dest + source * COPIES + copy, live, other=-1).to(tl.int64)
            tl.store(rows + row * dim + d, values, (row >= 0) & (d < dim))
    clear_share(rows, scales, order, count, dim)


@triton.jit
def _smoothed(x, scale, smoothing, d, mask):
    v = fetch(x + d, mask)
    if scale is not None:
        v *= fetch(scale + smoothing + d, mask)
    return v


@triton.jit
def _static_codes(v, scale, offset):
    level = _as_fp16(_as_fp16(_as_fp16(v) * _as_fp16(scale)) + _as_fp16(offset))
    level = tl.where(level == level, tl.minimum(tl.maximum(level, -128.0), 127.0), 0.0)
    return nearest_whole(level).to(tl.int32).to(tl.int8)


@triton.jit
def _as_fp16(v):
    return v.to(tl.float16).to(tl.float32)
