"""Streams on their way through connections that follow each other directly.

Each write waits, and the next read carries it out in the same pass. Nobody can change the streams in between,
so backward can also get them again by replaying the writes, instead of keeping them.
"""

from typing import Any

import torch
from torch import Tensor

from mhc import private
from mhc.backends import requested
from mhc.backends.interface import Mixing
from mhc.ops.library import by_token, full_precision, like, op
from mhc.ops.streams.read_write import ReadState, branch_output, read_inputs
from mhc.ops.streams.registered import read_gradients, read_op, write_op, writer


class Chain:
    """Starts from x [..., n, dim]. Call `read` and `write` in turns, and then `streams`.

    pre: [..., n], for the single-pass form; each read then replaces `self.pre` with its own.
    keep_every: backward keeps the streams of one read in this many, and replays the others.
    """

    def __init__(self, x: Tensor, pre: Tensor | None = None, keep_every: int = 1) -> None:
        self.shape, self.x, self.pre = x.shape, by_token(x, 2), None if pre is None else by_token(pre, 1)
        self.keep_every, self.reads, self.request = keep_every, 0, requested()
        self.y = self.post = self.res = self.placeholder = None  # The write that waits.
        self.history: list[Any] = []  # The streams kept last, and the y, post and res of each write since.
        self.replayed: dict[int, Tensor] = {}  # Backward replays these writes once, for all of their reads.

    def read(self, weight: Tensor, bias: Tensor, scale: Tensor, mixing: Mixing) -> Tensor:
        """The branch's input [..., dim]."""
        waiting = self.y, self.post, self.pre, self.res, self.placeholder
        inputs = *read_inputs(self.x, weight, bias, scale, mixing), *waiting
        compiling = torch.compiler.is_compiling()
        kept = self.reads % self.keep_every == 0 or (not compiling and private.transforming())
        if kept:
            results = read_op(*inputs, *mixing, self.request)
        else:
            self.history += [part.detach() for part in (self.y, self.post, self.res)]  # type: ignore[attr-defined]
            settings, replayed = (*mixing, self.request), None if compiling else self.replayed
            results = _ReplayingRead.apply(*inputs, settings, replayed, *self.history)
        h, pre, self.post, res, self.placeholder, *_, written = results
        # Their gradients go through the placeholder.
        self.x, self.res = self.x.detach() if self.y is None else written, res.detach()
        self.pre, self.reads = None if self.pre is None else pre, self.reads + 1
        if kept:
            self.history, self.replayed = [self.x.detach()], {}
        return h.view(*self.shape[:-2], self.shape[-1])

    def write(self, y: Tensor) -> None:
        self.y = branch_output(y, (*self.shape[:-2], self.shape[-1]), self.x)  # type: ignore[assignment]

    def state(self) -> ReadState:
        """What the latest read saw and computed, with no gradient."""
        parts: Any = self.x, self.post, self.res
        return ReadState(*(part.detach().view(*self.shape[:-2], *part.shape[1:]) for part in parts), None)  # type: ignore[call-arg]

    def streams(self) -> Tensor:
        return write_op(self.x, self.y, self.post, self.res, self.placeholder, self.request).view(self.shape)


def _replay(x: Tensor, writes: list[Tensor], request: str) -> dict[int, Tensor]:
    """The streams after each write, keyed by how many of `writes` (y, post, res, y, ...) they took."""
    after = {}
    for end in range(3, len(writes) + 1, 3):
        y, post, res = (part.contiguous() for part in writes[end - 3 : end])
        after[end] = x = writer(request, x, y).write(x, y, post, res)
    return after


# The compiler would merge replayed writes with the original ones, and keep their results after all.
@op("replay_streams", lambda x: like(x))
def replay_op(x: Tensor, writes: list[Tensor], request: str) -> Tensor:
    return _replay(x, writes, request)[len(writes)]


class _ReplayingRead(torch.autograd.Function):
    """`read_op` on its nine tensors, then the settings, the cache of replayed streams, and the history."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        inputs, (ctx.settings, ctx.replayed), history = args[:9], args[9:11], args[11:]
        *results, z, inv_rms, written = read_op(*inputs, *ctx.settings)
        ctx.save_for_backward(*inputs[1:7], z, inv_rms, *history)
        ctx.mark_non_differentiable(written)
        ctx.set_materialize_grads(False)  # Autograd would make zeros of the streams' size for `written`.
        return *results, written

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors, request = ctx.saved_tensors, ctx.settings[-1]
        saved, (first, *writes) = tensors[:8], tensors[8:]
        if ctx.replayed is None:
            x = replay_op(first, writes, request)
        else:
            if len(writes) not in ctx.replayed:
                with full_precision(first.device):
                    ctx.replayed.update(_replay(first.contiguous(), writes, request))
            x = ctx.replayed.pop(len(writes))
        return *read_gradients((x, *saved), grads, ctx.settings), *[None] * (3 + len(writes))
