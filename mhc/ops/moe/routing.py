"""Dispatch and combine: tokens to rows sorted by expert, and back.

Shapes: x [T, dim]; expert_idx, weights [T, k]. Slot `t*k + j` is token t's j-th choice; id -1 means no expert.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mhc.backends import requested
from mhc.backends.interface import CODE_DTYPES, LARGEST_CODE, Bins, compute_dtype
from mhc.backends.portable.routing import smoothing_by_row
from mhc.errors import UsageError
from mhc.ops import checks
from mhc.ops.library import int32, op
from mhc.ops.moe.steps import combiner, dispatcher

QUANTS = ("none", *CODE_DTYPES)


@dataclass
class Dispatched:
    """Tokens sorted by expert. Past the kept rows, `rows` and `scales` are 0 and `order` is -1."""

    rows: Tensor  # [T*k, dim], or [experts, capacity, dim]
    scales: Tensor | None  # one a row, for int8 and fp8
    dest: Tensor  # int32 [T*k]: each slot's row, or -1
    order: Tensor  # int32, one a row: its slot
    counts: Tensor  # int32 [experts]: the rows each expert kept


def dispatch(
    x: Tensor,
    expert_idx: Tensor,
    num_experts: int,
    *,
    quant: str = "none",
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    expert_range: tuple[int, int] | None = None,
    capacity: int | None = None,
    dequantize: bool = False,
    check_ids: bool = True,
) -> Dispatched:
    """Copy each token to a row for each of its experts, sorted stably by expert, and quantise the rows.

    quant: "none"; "int8" or "fp8", with one scale a row, after smoothing by `scale` ([1, dim], or one row
        for each expert in the range) if given; or "int8-static", `round(x * scale + offset)` in fp16.
    expert_range: keep only the slots of experts `start` to `end - 1`.
    capacity: each expert keeps its first `capacity` slots, and is padded to as many.
    dequantize: return the values that the codes stand for, with smoothing and offset undone, in x's dtype
        and with a straight-through gradient.
    check_ids: refuse ids outside -1 to `num_experts - 1`, at the cost of a host sync. Unchecked, they get no row.
    """
    checks.tokens(x, expert_idx)
    bins = _bins(num_experts, expert_range, capacity)
    scale, offset = _quant_inputs(x, bins, quant, scale, offset)
    settings = *bins[:4], quant, bool(dequantize), bool(check_ids), requested()
    rows, scales, *plan = dispatch_op(x, expert_idx, scale, offset, *settings)
    if bins.capacity is not None:
        rows = rows.view(bins.end - bins.start, bins.capacity, x.shape[1])
    return Dispatched(rows, scales if quant in LARGEST_CODE else None, *plan)


def combine(rows: Tensor, dest: Tensor, weights: Tensor, *, check_dest: bool = True) -> Tensor:
    """`out[t] = sum_j weights[t, j] * rows[dest[t*k + j]]`: [T, dim], summed in fp32, in the rows' dtype.

    `rows` is [R, dim] or [experts, capacity, dim], and `dest` is `dispatch`'s: no two slots share a row.
    check_dest: backward refuses any other `dest`, at the cost of a host sync.
    """
    checks.floating("rows (dequantise them first)", rows)
    rows = rows.flatten(0, 1) if rows.ndim == 3 else rows
    checks.matrix("rows", rows, "[rows, dim] or [experts, capacity, dim]")
    checks.floating("weights", weights)
    checks.matrix("weights", weights, "[tokens, top_k]")
    checks.indices("dest", dest)
    checks.shape("dest", dest, weights.shape if dest.ndim == 2 else (weights.numel(),), rows)
    checks.shape("weights", weights, weights.shape, rows)
    dest, weights = int32(dest.reshape(weights.shape)), weights.to(compute_dtype(rows.dtype))
    return combine_op(rows, dest, weights, bool(check_dest), requested())


def _bins(num_experts: int, expert_range: tuple[int, int] | None, capacity: int | None) -> Bins:
    num_experts = checks.index("num_experts", num_experts)
    checks.integer("num_experts", num_experts)
    span = (0, num_experts) if expert_range is None else tuple(checks.index("expert_range", i) for i in expert_range)
    if len(span) != 2 or not 0 <= span[0] < span[1] <= num_experts:
        raise UsageError(f"expert_range must be (start, end) with 0 <= start < end <= {num_experts}, not {span}")
    if capacity is not None:
        capacity = checks.index("capacity", capacity)
        checks.integer("capacity", capacity, 0)
    return Bins(num_experts, span[0], span[1], capacity)


def _quant_inputs(
    x: Tensor, bins: Bins, quant: str, scale: Tensor | None, offset: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    checks.one_of("quant", quant, QUANTS)
    if quant == "int8-static":
        if scale is None or offset is None:
            raise UsageError("quant 'int8-static' needs both scale and offset")
        both = [torch.as_tensor(value, device=x.device).detach().float().flatten() for value in (scale, offset)]
        checks.shape("scale", both[0], (1,), x)
        checks.shape("offset", both[1], (1,), x)
        return both[0], both[1]
    if offset is not None:
        raise UsageError(f"offset is only for quant 'int8-static', not {quant!r}")
    if scale is None:
        return None, None
    if quant == "none":
        raise UsageError("scale smooths rows before they are quantised: give quant 'int8' or 'fp8' too")
    rows = 1 if scale.shape[:1] == (1,) else bins.end - bins.start
    checks.shape("scale (one row, or one for each expert in the range)", scale, (rows, x.shape[1]), x)
    return scale.detach().to(compute_dtype(x.dtype)), None


def _fake_dispatch(
    x: Tensor, expert_idx: Tensor, start: int, end: int, capacity: int | None, quant: str, dequantize: bool
) -> tuple[Tensor, ...]:
    count = expert_idx.numel() if capacity is None else (end - start) * capacity
    rows = x.new_empty(count, x.shape[1], dtype=x.dtype if dequantize else CODE_DTYPES.get(quant, x.dtype))
    scales = x.new_empty(count if quant in LARGEST_CODE else 0, dtype=compute_dtype(x.dtype))
    return rows, scales, *(x.new_empty(size, dtype=torch.int32) for size in (expert_idx.numel(), count, end - start))


@op("dispatch", _fake_dispatch)
def dispatch_op(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    num_experts: int,
    start: int,
    end: int,
    capacity: int | None,
    quant: str,
    dequantize: bool,
    check_ids: bool,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    if check_ids:
        checks.within("expert_idx", expert_idx, -1, num_experts)
    bins, expert_idx = Bins(num_experts, start, end, capacity), int32(expert_idx)
    backend = dispatcher(request, x, expert_idx.shape[1], bins, quant, scale is not None and offset is None)
    rows, scales, plan = backend.dispatch(x, expert_idx, bins, quant, scale, offset, dequantize and scale is None)
    if dequantize and scale is not None:
        if offset is None:
            values = rows.to(scale.dtype) * scales[:, None]
            scale = smoothing_by_row(scale, expert_idx, plan.order, bins)
        else:
            values = rows - offset
        rows = torch.where((plan.order[:, None] >= 0) & (scale != 0), values / scale, 0).to(x.dtype)
    scales = x.new_empty(0, dtype=compute_dtype(x.dtype)) if scales is None else scales
    return rows, scales, plan.dest, plan.order, plan.counts


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, expert_idx, *_, ctx.request = inputs
    ctx.save_for_backward(output[2].view(expert_idx.shape))
    ctx.mark_non_differentiable(*(output[1:] if output[0].dtype == x.dtype else output))


def _dispatch_backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    (dest,) = ctx.saved_tensors
    ones = grad.new_ones(dest.shape, dtype=compute_dtype(grad.dtype))
    return combine_op(grad, dest, ones, False, ctx.request), *[None] * 11


dispatch_op.register_autograd(_dispatch_backward, _save_dispatch)


@op("combine", lambda rows, dest: rows.new_empty(dest.shape[0], rows.shape[1]))
def combine_op(rows: Tensor, dest: Tensor, weights: Tensor, check_dest: bool, request: str) -> Tensor:
    if dest.device.type == "cpu":  # Elsewhere this would be a host sync.
        checks.within("dest", dest, -1, rows.shape[0])
    return combiner(request, rows, dest).combine(rows, dest, weights)


@combine_op.gradients("rows", "weights")
def combine_backward_op(
    grad: Tensor, rows: Tensor, dest: Tensor, weights: Tensor, check_dest: bool, request: str
) -> tuple[Tensor, Tensor]:
    if check_dest and (shared := (dest.cpu().flatten().add(1).bincount()[1:] > 1).nonzero()).numel():
        raise UsageError(f"combine has no gradient when slots share a row, and dest names row {int(shared[0])} twice")
    return combiner(request, rows, dest).combine_backward(grad, rows, dest, weights)
