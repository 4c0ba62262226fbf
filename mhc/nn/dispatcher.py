"""How tokens reach their experts and come back. `mhc.parallel` has the dispatcher for experts on other ranks.

Shapes: x [T, dim]; expert_idx, weights [T, k].
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mhc.ops.moe.routed import Received

Value = TypeVar("Value")


class Rows(NamedTuple):
    """Tokens that have reached their experts' rank, with those experts' ids as that rank numbers them.

    A token is here once. The experts copy it to a row for each of its slots, so that backward need not keep the copies.
    """

    x: Tensor
    expert_idx: Tensor
    weights: Tensor
    received: Received | None = None  # If they came from other ranks, perhaps as int8 or fp8 with scales.
    route: Any = None  # The dispatcher's own note of the way back.


class Pending(NamedTuple, Generic[Value]):
    """Something on its way. Other work can go on until `wait()`."""

    wait: Callable[[], Value]


class Dispatcher:
    """For experts on this device. Nothing travels, and the experts quantise the tokens as they gather them."""

    ranks = 1  # that the experts are sharded over

    def send(self, x: Tensor, expert_idx: Tensor, weights: Tensor, quant: str) -> list[Pending[Rows]]:
        """Start the tokens on their way, in one or more chunks."""
        return [Pending(lambda: Rows(x, expert_idx, weights))]

    def collect(self, out: Tensor, rows: Rows) -> Pending[Tensor]:
        """Start a chunk's results on their way back, to be summed for each token."""
        return Pending(lambda: out)

    def run(
        self,
        experts: Callable[..., Tensor],
        shared: Callable[[Tensor], Tensor] | None,
        x: Tensor,
        expert_idx: Tensor,
        weights: Tensor,
        quant: str,
    ) -> Tensor:
        """Send, compute, collect: [T, dim]. A chunk travels while the shared expert, or another chunk, computes.

        experts: is called as `Experts` is, and given `received` only for tokens from other ranks.
        """
        arriving = self.send(x, expert_idx, weights, quant)
        beside = None if shared is None else shared(x)
        returning = []
        for chunk in arriving:
            rows = chunk.wait()
            extra = () if rows.received is None else (rows.received,)
            returning.append(self.collect(experts(rows.x, rows.expert_idx, rows.weights, *extra), rows))
        chunks = [chunk.wait() for chunk in returning]
        out = chunks[0] if len(chunks) == 1 else torch.cat(chunks)
        return out if beside is None else out + beside
