"""Dispatch and combine: allocate the results and launch `kernels/routing.cpp`."""

import torch
from torch import Tensor

from mhc.backends.cpu.loader import launch, library, threads_for
from mhc.backends.cpu.memory import empty
from mhc.backends.interface import CODE_DTYPES, LARGEST_CODE, Bins, Plan

QUANTS = ("none", "int8", "int8-static", "fp8")  # in the order of the kernels' `Quant`


def sort_slots(expert_idx: Tensor, bins: Bins) -> Plan:
    slots, experts = expert_idx.numel(), bins.end - bins.start
    plan = Plan(*map(expert_idx.new_empty, (slots, bins.rows(slots), experts)))
    capacity = -1 if bins.capacity is None else bins.capacity
    launch(library("routing").sort_slots, slots, bins.rows(slots), bins.start, experts, capacity, expert_idx, *plan)
    return plan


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
    plan = plan or sort_slots(expert_idx, bins)
    count = bins.rows(expert_idx.numel())
    rows = empty(x, count, x.shape[1], dtype=x.dtype if dequantize else CODE_DTYPES.get(quant, x.dtype))
    scales = x.new_empty(count, dtype=torch.float32) if quant in LARGEST_CODE else None
    smoothing_rows = 0 if scale is None or offset is not None else scale.shape[0]
    sizes = threads_for(rows), *x.shape, x.dtype, expert_idx.shape[1], count, bins.start
    inputs = x, expert_idx, plan.dest, plan.order, scale, offset
    launch(library("routing").dispatch, *sizes, QUANTS.index(quant), dequantize, smoothing_rows, *inputs, rows, scales)
    return rows, scales, plan


def _sizes(rows: Tensor, dest: Tensor) -> tuple:
    return threads_for(rows), dest.shape[0], rows.shape[1], rows.dtype, dest.shape[1]


def combine(rows: Tensor, dest: Tensor, weights: Tensor) -> Tensor:
    out = empty(rows, dest.shape[0], rows.shape[1])
    launch(library("routing").combine, *_sizes(rows, dest), rows, dest, weights, out)
    return out


def combine_backward(grad: Tensor, rows: Tensor, dest: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    grads = empty(rows), empty(weights)
    launch(library("routing").combine_backward, *_sizes(rows, dest), len(rows), grad, rows, dest, weights, *grads)
    return grads
