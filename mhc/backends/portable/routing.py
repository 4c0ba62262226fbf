"""Sorting tokens by expert, quantising them, and summing the experts' rows again.

Shapes: x [T, D]; expert_idx [T, k], int32; rows [R, D], where R is `bins.rows(T*k)`; weights [T, k].
"""

import torch
from torch import Tensor

from mhc.backends.interface import CODE_DTYPES, LARGEST_CODE, Bins, Plan, compute_dtype


def sort_ids(ids: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """`ids.sort(stable=True)`, for integers of at most `bound` in magnitude."""
    if ids.device.type != "npu" or bound > 2**24:
        return ids.sort(stable=True)
    # Ascend sorts integers on its slow auxiliary CPU, and fp32, which holds these exactly, on its vector cores.
    keys, position = ids.float().sort(stable=True)
    return keys.to(ids.dtype), position


def sort_slots(expert_idx: Tensor, bins: Bins) -> Plan:
    """Sort the slots stably by expert. No shape depends on the ids, so this never waits on the device."""
    experts, slots = bins.end - bins.start, expert_idx.numel()
    local = expert_idx.flatten().long() - bins.start
    local = torch.where((local >= 0) & (local < experts), local, experts)  # Slots left out sort last.
    expert, slot = sort_ids(local, experts)
    sizes = _occurrences(local, experts + 1)
    counts, row, kept = sizes[:-1], torch.arange(slots, dtype=torch.int32, device=local.device), expert < experts
    if bins.capacity is not None:
        rank = row - (sizes.cumsum(0, dtype=torch.int32) - sizes)[expert]
        row, kept = expert.int() * bins.capacity + rank, kept & (rank < bins.capacity)
        counts = counts.clamp(max=bins.capacity)
    row = torch.where(kept, row, -1)
    dest = torch.empty_like(row).scatter(0, slot, row)
    order = row.new_full((bins.rows(slots) + 1,), -1).scatter(0, row.long() + 1, slot.int())[1:]
    return Plan(dest, order.clone(), counts.clone())


def row_experts(counts: Tensor, rows: int) -> Tensor:
    """The expert of each sorted row, from `counts` [E]: int32 [rows]. The last also gets those that are nobody's."""
    starts = counts[:-1].cumsum(0, dtype=torch.int32)
    return _occurrences(starts.long(), rows + 1)[:-1].cumsum(0, dtype=torch.int32)


def _occurrences(values: Tensor, bound: int) -> Tensor:
    """`bincount` without a host sync. Ascend leaves `searchsorted`, and such sums in int64, to its auxiliary CPU."""
    ones = torch.ones_like(values, dtype=torch.int32)
    return ones.new_zeros(bound).scatter_add(0, values, ones)


def take(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]` along the first axis, with zeros where the index is -1."""
    padded = torch.cat([source.new_zeros(1, *source.shape[1:]), source])
    return padded.index_select(0, index + 1)


def quantize(v: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    """Codes [R, D] and scales [R] for "int8" or "fp8". A row's NaN lives on in its scale."""
    v, largest = v.to(compute_dtype(v.dtype)), LARGEST_CODE[quant]
    scales = v.abs().amax(-1) / largest
    codes = (v / scales[:, None]).nan_to_num(nan=0.0, posinf=0.0, neginf=0.0).clamp(-largest, largest)
    return (codes.round() if quant == "int8" else codes).to(CODE_DTYPES[quant]), scales


def quantize_static(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    codes = (x.half() * scale.half() + offset.half()).float()
    return codes.nan_to_num(nan=0.0).round().clamp(-128, 127).to(torch.int8)


def widen(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values [R, D] that `quantize`'s results stand for."""
    return (codes.to(scales.dtype) * scales[:, None]).to(dtype)


def smoothing_by_row(scale: Tensor, expert_idx: Tensor, order: Tensor, bins: Bins) -> Tensor:
    """Each row's smoothing factors, from `scale` [1, D] or [end - start, D]."""
    if scale.shape[0] == 1:
        return scale
    return scale[take(expert_idx.flatten() - bins.start, order)]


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
    """Rows, their scales [R] if the quantisation has any, and the plan. Ids outside the bins get no row.

    `dequantize` returns rows in x's dtype; it never comes with `scale`. `plan` is what an earlier call
    returned for these ids and bins, to save sorting them again.
    """
    if plan is None:
        plan = sort_slots(expert_idx, bins)
    token = plan.order.div(expert_idx.shape[1], rounding_mode="floor")
    if quant == "none":
        return take(x, token), None, plan
    if quant == "int8-static":
        assert scale is not None
        assert offset is not None
        return take(quantize_static(x, scale, offset), token), None, plan
    if scale is not None:
        return *quantize(take(x, token) * smoothing_by_row(scale, expert_idx, plan.order, bins), quant), plan
    codes, scales = quantize(x, quant)  # Once a token, not once a slot.
    if dequantize:
        return take(widen(codes, scales, x.dtype), token), take(scales, token), plan
    return take(codes.view(torch.int8), token).view(codes.dtype), take(scales, token), plan


def combine(rows: Tensor, dest: Tensor, weights: Tensor) -> Tensor:
    """`out[t] = sum_j weights[t, j] * rows[dest[t, j]]`. dest is int32 [T, k]; a slot with -1 adds nothing."""
    out = weights.new_zeros(dest.shape[0], rows.shape[1])
    if rows.shape[0]:
        for row, weight in zip(dest.T, weights.T, strict=True):
            term = rows.index_select(0, row.clamp(min=0)) * weight[:, None]
            out += term.masked_fill_(row[:, None] < 0, 0)
    return out.to(rows.dtype)


def combine_backward(grad: Tensor, rows: Tensor, dest: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of rows and weights. No two slots share a row."""
    grad = grad.to(weights.dtype)[:, None, :]
    picked = take(rows, dest.flatten()).unflatten(0, dest.shape)
    dweights = (picked * grad).sum(-1).masked_fill(dest < 0, 0)
    drows = rows.new_zeros(rows.shape[0] + 1, rows.shape[1])  # Row 0 takes the slots without a row.
    drows[dest.flatten() + 1] = (weights[:, :, None] * grad).flatten(0, 1).to(rows.dtype)
    return drows[1:].clone(), dweights
