"""Ops through which a compiled graph, or a backward pass, reaches a router's state each time it runs.

The graph holds only a key, so all routers can share it. The ops live here because `CACHE_TAG` covers this package.
"""

import itertools
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from mhc import private
from mhc.ops.library import like, op


class Recorder(Protocol):
    """What these ops ask of `mhc.nn.router_state.RouterState`."""

    def count_compiled(self, counts: Tensor, observed: Tensor | None, pooled: bool, grad_enabled: bool) -> Tensor: ...

    def spend(self) -> None: ...

    def loss_gradient(self, given: Tensor) -> Tensor: ...


_keys = itertools.count()
_recorders: "weakref.WeakValueDictionary[int, Recorder]" = weakref.WeakValueDictionary()
_NEEDS_PYTHON = (torch.Tag.cudagraph_unsafe,)  # A CUDA graph would replay these ops' kernels without their Python.


def key_for(recorder: Recorder) -> Tensor:
    key = next(_keys)
    _recorders[key] = recorder
    return torch.tensor(key, device="cpu")


@op("record_routing", lambda weights, counts: (like(weights), like(counts)), tags=_NEEDS_PYTHON)
def record_op(
    weights: Tensor, counts: Tensor, observed: Tensor | None, key: Tensor, place: int, pooled: bool, grad_enabled: bool
) -> tuple[Tensor, Tensor]:
    """Count a call. `place` stops the compiler from merging two calls on the same input."""
    return weights.clone(), _recorders[int(key)].count_compiled(counts, observed, pooled, grad_enabled).clone()


@op("spend_routing", lambda grad: like(grad), tags=_NEEDS_PYTHON)
def spend_op(grad: Tensor, key: Tensor) -> Tensor:
    if recorder := _recorders.get(int(key)):
        recorder.spend()
    return grad.clone()


record_op.register_autograd(
    lambda ctx, grad, _: (spend_op(grad, *ctx.saved_tensors), *[None] * 6),
    lambda ctx, inputs, output: ctx.save_for_backward(inputs[3]),
)


@op("attach_loss", lambda carrier, loss: (like(carrier), like(loss)))
def attach_op(carrier: Tensor, loss: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """The identity on both. A backward pass through `carrier` also starts one through `loss`."""
    return carrier.clone(), loss.clone()


@op("attached_loss_gradient", lambda given: like(given), tags=_NEEDS_PYTHON)
def loss_gradient_op(given: Tensor, key: Tensor) -> Tensor:
    recorder = _recorders.get(int(key))
    return (given if recorder is None else recorder.loss_gradient(given)).clone()


def _save_attachment(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.set_materialize_grads(False)  # An unused carrier may be as large as the logits.
    ctx.save_for_backward(inputs[2])
    ctx.like_loss = {"dtype": inputs[1].dtype, "device": inputs[1].device}


def _attachment_backward(ctx: Any, grad: Tensor | None, given: Tensor | None) -> tuple[Tensor | None, ...]:
    if given is not None and not private.tracing():
        return grad, given, None
    given = torch.zeros((), **ctx.like_loss) if given is None else given
    return grad, loss_gradient_op(given, *ctx.saved_tensors), None


attach_op.register_autograd(_attachment_backward, _save_attachment)
