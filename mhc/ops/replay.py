"""Reading streams without keeping them: backward gets them again by replaying earlier writes."""

from typing import Any

import torch
from torch import Tensor

from mhc.backends import requested
from mhc.backends.interface import Mixing
from mhc.ops import streams
from mhc.ops.library import full_precision, like, op
from mhc.ops.stream_ops import read_gradients, read_op, writer


class Trail:
    """One block of connections: its first streams, and the y, post and res of each write since."""

    def __init__(self) -> None:
        self.history: list[Tensor] = []
        self.latest: Tensor | None = None
        # Backward replays the block once, and each read takes its streams from here.
        self.replayed: dict[int, Tensor] = {}

    def read(
        self, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: Mixing
    ) -> tuple[Tensor, streams.ReadState]:
        if x is not self.latest:  # The block starts here, or a hook has replaced the streams.
            self.history, self.replayed = [streams.by_token(x.detach(), 2)], {}
            return streams.linked_read(x, weight, bias, scale, mixing)
        inputs = streams.read_inputs(x, weight, bias, scale, mixing)
        replayed = None if torch.compiler.is_compiling() else self.replayed
        return streams.unflatten_read(x, _Read.apply(*inputs, (*mixing, requested()), replayed, *self.history))

    def write(self, state: streams.ReadState, y: Tensor) -> Tensor:
        self.history += [part.detach() for part in streams.write_inputs(state.x, y, state.post, state.res)]
        self.latest = streams.linked_write(state, y)
        return self.latest


def _replay(x: Tensor, writes: list[Tensor], request: str) -> dict[int, Tensor]:
    """The streams after each write, keyed by how many of `writes` (y, post, res, y, ...) they took."""
    after = {}
    for end in range(3, len(writes) + 1, 3):
        after[end] = x = writer(request, x).write(x, *(part.contiguous() for part in writes[end - 3 : end]))
    return after


# The compiler would merge replayed writes with the original ones, and keep their results after all.
@op("replay_streams")
def replay_op(x: Tensor, writes: list[Tensor], request: str) -> Tensor:
    return _replay(x, writes, request)[len(writes)]


replay_op.register_fake(lambda x, *_: like(x)[0])


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        scale: Tensor,
        settings: tuple[Any, ...],
        replayed: dict[int, Tensor] | None,
        *history: Tensor,
    ) -> tuple[Tensor, ...]:
        h, post, res, port, z, inv_rms = read_op(x, weight, bias, scale, *settings)
        ctx.save_for_backward(weight, bias, scale, z, inv_rms, *history)
        ctx.settings, ctx.replayed = settings, replayed
        return h, post, res, port

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, scale, z, inv_rms, first, *writes = ctx.saved_tensors
        if ctx.replayed is None:
            x = replay_op(first, writes, ctx.settings[-1])
        else:
            if len(writes) not in ctx.replayed:
                with full_precision(first.device):
                    ctx.replayed.update(_replay(first.contiguous(), writes, ctx.settings[-1]))
            x = ctx.replayed.pop(len(writes))
        gradients = read_gradients((x, weight, bias, scale, z, inv_rms), grads, ctx.settings)
        return *gradients, *[None] * (3 + len(writes))
