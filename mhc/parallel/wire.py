"""Rows on the wire: codes and scales, packed with whatever travels beside them into one all-to-all."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mhc.backends.interface import Bins, Plan
from mhc.backends.portable.routing import widen
from mhc.ops.routing import dispatcher


def encode(request: str, x: Tensor, quant: str, plan: Plan | None = None, ids: Tensor | None = None) -> list[Tensor]:
    """x [T, dim] as `[rows]`, or quantised as `[codes, scales]`: the rows of a `plan` for `ids`, or else x's own."""
    if plan is None or ids is None:
        if quant == "none":
            return [x]
        order = torch.arange(len(x), dtype=torch.int32, device=x.device)
        plan, ids = Plan(order, order, order.new_full((1,), len(x))), order.new_zeros(len(x), 1)
    bins = Bins(len(plan.counts), 0, len(plan.counts))
    rows, scales, _ = dispatcher(request, x, ids.shape[1], bins, quant).dispatch(x, ids, bins, quant, plan=plan)
    return [rows] if quant == "none" else [rows, scales[:, None]]


def decode(encoded: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The rows that `encode`'s result stands for."""
    return encoded[0] if len(encoded) == 1 else widen(encoded[0], encoded[1][:, 0], dtype)


def all_to_all(parts: Sequence[Tensor], sent: list[int], received: list[int], group: dist.ProcessGroup) -> list[Tensor]:
    """Send `sent[r]` rows of each part [sum(sent), any width] to rank r, in one collective.

    They go as int8, which gloo, NCCL and HCCL all carry; not all of them take float8 or int16.
    """
    raw = [part.contiguous().view(torch.int8) for part in parts]
    packed = raw[0] if len(raw) == 1 else torch.cat(raw, dim=1)
    arrived = packed.new_empty(sum(received), packed.shape[1])
    dist.all_to_all_single(arrived, packed, received, sent, group)
    if len(parts) == 1:
        return [arrived.view(parts[0].dtype)]
    unpacked = [part.new_empty(len(arrived), part.shape[1]) for part in parts]
    for part, columns in zip(unpacked, arrived.split([part.shape[1] for part in raw], dim=1), strict=True):
        part.view(torch.int8).copy_(columns)  # A view of the columns would be misaligned.
    return unpacked
