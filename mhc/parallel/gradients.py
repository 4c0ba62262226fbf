"""Gradients of a sharded model: when they are reduced, and their norm over all ranks."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from mhc import private


class Reducer:
    """Averages, over their replicas, the gradients that FSDP does not look after.

    Each all-reduce starts once its gradient is accumulated, and backward waits for them only at its end. As in DDP,
    the sum so far is averaged, so that doing it in every backward or only in the last gives the same.
    """

    def __init__(self) -> None:
        self.enabled = True
        self.postponed: set[Tensor] = set()  # Someone else will `add` these.
        self._waiting: dict[Tensor, dist.ProcessGroup] = {}
        self._running: list[Any] = []

    def watch(self, weight: Tensor, group: dist.ProcessGroup) -> None:
        """Call this in each forward that uses `weight`. A hook on the weight itself would be lost in `Module.to`."""
        node = torch.autograd.graph.get_gradient_edge(weight).node
        if self not in node.metadata:  # type: ignore[operator]
            node.metadata[self] = node.register_hook(partial(self._accumulated, weight, group))  # type: ignore[index]

    def add(self, weight: Tensor, group: dist.ProcessGroup) -> None:
        """Have `finish` reduce this weight's gradient."""
        self._waiting[weight] = group

    def finish(self) -> None:
        """Reduce whatever has not been, and wait."""
        for weight in list(self._waiting):
            self._start(weight)
        while self._running:
            self._running.pop(0).wait()

    def _accumulated(self, weight: Tensor, group: dist.ProcessGroup, *_: Any) -> None:
        if weight in self.postponed:
            return
        self.add(weight, group)
        if self.enabled:
            private.after_backward(self.finish)
            self._start(weight)

    @torch.no_grad()
    def _start(self, weight: Tensor) -> None:
        group = self._waiting.pop(weight)
        if weight.grad is None:
            return
        if not local_part(weight.grad).is_contiguous():
            weight.grad = weight.grad.contiguous()
        self._running.append(dist.all_reduce(local_part(weight.grad).div_(group.size()), group=group, async_op=True))


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Within this, backward only accumulates on each rank. The first backward after it reduces the sum.

    Meanwhile a rank holds whole gradients of the weights that FSDP shards. An unsharded model is left alone.
    """
    if not isinstance(model, FSDPModule):
        yield
        return
    _set_sync(model, False)
    try:
        yield
    finally:
        _set_sync(model, True)


def _set_sync(model: Any, enabled: bool) -> None:
    model.set_requires_gradient_sync(enabled)
    model.gradient_reducer.enabled = enabled


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def grad_norm(model: nn.Module, group: dist.ProcessGroup | None = None) -> Tensor:
    """The 2-norm of the whole model's gradient, on any layout. All ranks of `group` (default: all) call this."""
    weights = [weight for weight in model.parameters() if weight.grad is not None]
    if not isinstance(first := next(model.parameters()), DTensor):
        return nn.utils.get_total_norm(_gradients(weights))
    on_two_stages = set(getattr(model, "tied_weights", ()))
    by_copies: dict[int, list[Tensor]] = {}
    for weight in weights:
        assert isinstance(weight, DTensor)
        axes = zip(weight.device_mesh.shape, weight.placements, strict=True)
        copies = math.prod(size for size, how in axes if how.is_replicate()) * (2 if weight in on_two_stages else 1)
        by_copies.setdefault(copies, []).append(weight)
    squares = torch.zeros((), dtype=torch.promote_types(first.dtype, torch.float32), device=first.device)
    for copies, alike in by_copies.items():
        squares += nn.utils.get_total_norm(_gradients(alike)).to(squares).square() / copies
    dist.all_reduce(squares, group=group)
    return squares.sqrt()


@torch.no_grad()
def scale_gradients_(model: nn.Module, max_norm: float, norm: Tensor) -> None:
    """Clip gradients whose `grad_norm` is known."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in _gradients(model.parameters()):
        gradient.mul_(factor)


def clip_grad_norm_(model: nn.Module, max_norm: float, group: dist.ProcessGroup | None = None) -> Tensor:
    """As torch's, which takes neither weights on two meshes nor stages. Returns the norm before clipping."""
    norm = grad_norm(model, group)
    scale_gradients_(model, max_norm, norm)
    return norm


def _gradients(weights: Iterable[Tensor]) -> list[Tensor]:
    parts = (local_part(weight.grad) for weight in weights if weight.grad is not None)
    return [part for part in parts if part.numel()]
