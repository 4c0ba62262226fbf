"""Dispatch. Shapes are those of `portable.routing`. There is no host sync.

The operators know no id for "no expert", so such slots go to a spare expert after the last, which is cut off.
"""

import torch
from torch import Tensor

from mhc.backends.interface import Bins, Plan
from mhc.backends.npu.vendor import operator, unless_empty
from mhc.backends.portable.routing import quantize, smoothing_by_row, take, widen

UNTOUCHED = ("none", "fp8")  # The operator only moves these rows.


def needs_v2(bins: Bins, quant: str) -> bool:
    """Only `_v2` leaves rows unquantised, and only it skips the work for experts outside a range.

    Static codes and capacities stay with the older operator, which has them in every CANN.
    """
    ranged = bins.end - bins.start < bins.num_experts or bins.kept is not None  # Other ranks' experts are -1.
    return quant in UNTOUCHED or (ranged and quant == "int8" and bins.capacity is None)


@unless_empty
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
    if quant == "fp8":
        return _dispatch_fp8(x, expert_idx, bins, scale, dequantize, plan)
    experts, size = bins.end - bins.start, bins.rows(expert_idx.numel())
    kept = (expert_idx >= bins.start) & (expert_idx < bins.end)
    local = torch.where(kept, expert_idx - bins.start, experts)
    if needs_v2(bins, quant):
        rows, dest, counts, scales = _route_v2(x, local, experts, bins.capacity, quant, scale)
    else:
        rows, dest, counts, scales = _route_quant(x, local, experts, bins.capacity, quant, scale, offset)
    if plan is None:
        dest, counts = torch.where(kept.flatten(), dest, -1), counts[:experts].int()
        plan = Plan(dest, owners(dest, size), counts if bins.capacity is None else counts.clamp(max=bins.capacity))

    # Rows past the kept ones are uninitialised or the spare expert's, so they are filled, never multiplied by 0.
    rows = rows.flatten(0, -2)[:size]
    if quant != "int8":
        return rows.masked_fill_(plan.order[:, None] < 0, 0) if bins.zeroed else rows, None, plan
    scales = scales[:size]
    if bins.zeroed:
        clear_unscaled(rows, scales.masked_fill_(plan.order < 0, 0))
    return widen(rows, scales, x.dtype) if dequantize else rows, scales, plan


def _dispatch_fp8(
    x: Tensor, expert_idx: Tensor, bins: Bins, scale: Tensor | None, dequantize: bool, plan: Plan | None
) -> tuple[Tensor, Tensor, Plan]:
    """The routing operators have no fp8 with a scale a row, so torch rounds and they sort."""
    if scale is not None:
        rows, _, plan = dispatch(x, expert_idx, bins, "none", plan=plan)
        return *quantize(rows * smoothing_by_row(scale, expert_idx, plan.order, bins), "fp8"), plan
    codes, scales = quantize(x, "fp8")
    moved = widen(codes, scales, x.dtype) if dequantize else codes.view(torch.int8)
    rows, _, plan = dispatch(moved, expert_idx, bins, "none", plan=plan)
    return rows if dequantize else rows.view(codes.dtype), take(scales, plan.order // expert_idx.shape[1]), plan


def _route_quant(
    x: Tensor,
    local: Tensor,
    experts: int,
    capacity: int | None,
    quant: str,
    scale: Tensor | None,
    offset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rows, dest, counts before any capacity, and scales; the spare expert's come last."""
    if quant == "int8" and scale is not None and len(scale) > 1:
        scale = torch.cat([scale, scale[:1]])
    capped = capacity is not None
    rows, dest, counts, counts_before_capacity, scales = operator("npu_moe_init_routing_quant")(
        x,
        local,
        scale=scale,
        offset=offset,
        active_num=0,  # The default drops every row past the 1,024th.
        expert_capacity=capacity or 0,
        expert_num=experts + 1,
        drop_pad_mode=int(capped),
        expert_tokens_num_mode=0 if capped else 2,
        expert_tokens_before_capacity_flag=capped,
        quant_mode=int(quant == "int8"),
    )
    return rows, dest, counts_before_capacity if capped else counts, scales


def _route_v2(
    x: Tensor, local: Tensor, experts: int, capacity: int | None, quant: str, scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `_route_quant`. Without a capacity, it keeps to the options that older CANN accepts."""
    capped = capacity is not None
    return operator("npu_moe_init_routing_v2")(
        x,
        local,
        scale=None if scale is None else scale.expand(experts, -1).contiguous(),
        active_num=local.numel(),
        expert_capacity=capacity or -1,
        expert_num=experts + 1,
        drop_pad_mode=int(capped),
        expert_tokens_num_type=1,  # Counts, which are mode 2 of the other operator.
        expert_tokens_num_flag=True,
        quant_mode=1 if quant == "int8" else -1,
        # Always given: the default is cached from the process's first call. A capacity needs the full range.
        active_expert_range=[0, experts + 1 if capped else experts],
        row_idx_type=0,
    )


def clear_unscaled(codes: Tensor, scales: Tensor) -> None:
    """Zero the int8 rows [R, D] whose scale [R] is 0 or not finite: the vendor's kernels divide by any scale."""
    codes.masked_fill_(~((scales > 0) & scales.isfinite())[:, None], 0)


def owners(dest: Tensor, size: int) -> Tensor:
    """The inverse of `dest` [slots], in int32: for each of `size` rows, its slot or -1."""
    slots = torch.arange(len(dest), dtype=dest.dtype, device=dest.device)
    # Entry 0 takes the slots without a row.
    return dest.new_full((size + 1,), -1).scatter_(0, dest.long() + 1, slots)[1:].clone()
