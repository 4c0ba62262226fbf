"""Rows on the wire: one all-to-all that can be started and waited for apart, forward and backward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mhc.nn.dispatcher import Pending
from mhc.ops.library import full_precision

Start = Callable[..., Pending[Any]]


def all_to_all(
    parts: Sequence[Tensor], sent: list[int], received: list[int], group: dist.ProcessGroup
) -> Pending[list[Tensor]]:
    """Start sending `sent[r]` rows of each part [sum(sent), any width] to rank r, in one collective.

    They go as int8, which gloo, NCCL and HCCL all carry; not all of them take float8 or int16.
    """
    raw = [part.contiguous().view(torch.int8) for part in parts]
    packed = raw[0] if len(raw) == 1 else torch.cat(raw, dim=1)
    arrived = packed.new_empty(sum(received), packed.shape[1])
    work = dist.all_to_all_single(arrived, packed, received, sent, group, async_op=True)
    forms = [(part.shape[1], part.dtype) for part in parts]

    def wait() -> list[Tensor]:
        work.wait()
        if len(forms) == 1:
            return [arrived.view(forms[0][1])]
        unpacked = [arrived.new_empty(len(arrived), width, dtype=dtype) for width, dtype in forms]
        widths = [width * dtype.itemsize for width, dtype in forms]
        for part, columns in zip(unpacked, arrived.split(widths, dim=1), strict=True):
            part.view(torch.int8).copy_(columns)  # A view of the columns would be misaligned.
        return unpacked

    return Pending(wait)


def transfer(there: Start, back: Start, *tensors: Tensor) -> Pending[tuple[Any, ...]]:
    """`there(*tensors)`, with `back` for its gradient. As many of its results as there are tensors are differentiable.

    Starting and waiting are two autograd nodes. Backward meets them in the opposite order, so whatever forward
    computes between the two also hides the gradients' trip.
    """
    trip = _Trip(there, back, len(tensors))
    ticket = _Start.apply(trip, *tensors)
    return Pending(lambda: _Wait.apply(trip, ticket))


class _Trip:
    def __init__(self, there: Start, back: Start, differentiable: int) -> None:
        self.starts, self.differentiable = {"there": there, "back": back}, differentiable
        self.pending: list[Pending[Any]] = []

    def start(self, way: str, tensors: Sequence[Tensor]) -> None:
        with full_precision(tensors[0].device):
            self.pending.append(self.starts[way](*tensors))
        self.starts.pop("there", None)  # It may hold rows, which the graph must not keep.

    def wait(self) -> tuple[Any, ...]:
        return tuple(self.pending.pop().wait())


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, *tensors: Tensor) -> Tensor:
        ctx.trip = trip
        trip.start("there", tensors)
        return tensors[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.trip.wait()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, ticket: Tensor) -> tuple[Any, ...]:
        ctx.trip, results = trip, trip.wait()
        # A recomputation stops at the last tensor saved, and must leave nothing in flight.
        ctx.save_for_backward(ticket)
        ctx.mark_non_differentiable(*results[trip.differentiable :])
        ctx.set_materialize_grads(False)  # Autograd would fill a gradient with zeros for the codes too.
        ctx.zeros = [
            partial(torch.zeros, r.shape, dtype=r.dtype, device=r.device) for r in results[: trip.differentiable]
        ]
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor]:
        sent = [zeros() if grad is None else grad for zeros, grad in zip(ctx.zeros, grads, strict=False)]
        ctx.trip.start("back", sent)
        return None, sent[0].new_empty(0)
