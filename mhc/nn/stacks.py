"""Connections in a row. Each write is fused with the next read, unless a hook wants the streams in between.

Shapes: streams [..., n, dim]; pre [..., n].
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mhc.backends.interface import compute_dtype
from mhc.errors import UsageError
from mhc.nn.connection import Carry, HyperConnection
from mhc.nn.streams import check_streams, weigh_streams
from mhc.ops import checks
from mhc.ops.streams.chain import Chain


def recompute_interval(streams: int, connections: int) -> int:
    """With `recompute`, the streams are kept once in this many connections, which needs the least memory."""
    return max(1, round(math.sqrt(streams * connections / (streams + 2))))


class HyperSequential(nn.Module):
    """Connections in a row, with `nn.Sequential`'s state-dict keys. Further call arguments go to every branch.

    With `recompute`, backward keeps the streams only once every `sqrt(n L / (n + 2))` of the L connections,
    and gets the rest by replaying the mixing from the branches' outputs. No branch runs twice. A connection
    with a hook, an override or a wrapper of its own keeps its streams, as they may have been changed.
    """

    def __init__(self, *connections: HyperConnection, recompute: bool = False) -> None:
        super().__init__()
        self.recompute = recompute
        for index, connection in enumerate(connections):
            if not isinstance(connection, HyperConnection):
                raise UsageError(f"item {index} is a {type(connection).__name__}, not a HyperConnection")
            self.add_module(str(index), connection)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> HyperConnection:
        return list(self)[index]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._run(x, None, args, kwargs)[0]

    def _run(self, x: Tensor, pre: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Any]:
        """`pre` is None, but in the single-pass form."""
        chain = None
        for connection in self:
            if isinstance(connection, HyperConnection) and connection.chains():
                check_streams(x, connection.streams, connection.dim)
                first = None if chain is not None else x
                chain = chain or Chain(x, pre, self._keep_every(connection.streams))
                connection.extend(chain, args, kwargs, first)
                continue
            if chain is not None:
                x, pre, chain = chain.streams(), chain.pre, None
            if pre is None:
                x = connection(x, *args, **kwargs)
            else:
                x, pre = _carried(connection, x, pre.reshape(x.shape[:-1]), args, kwargs)
        return (x, pre) if chain is None else (chain.streams(), chain.pre)

    def _keep_every(self, n: int) -> int:
        return recompute_interval(n, len(self)) if self.recompute and torch.is_grad_enabled() else 1

    def extra_repr(self) -> str:
        return f"recompute={self.recompute}"


class SinglePassSequential(HyperSequential):
    """DeepSeek-V4.1's form: streams [..., n, dim] -> [..., dim]. Each branch reads with the last connection's pre.

    The first reads stream 0, and the last pre collapses the streams. Since a read then needs nothing from its own
    projection, one pass over the streams can do a write, the next projection and the next read.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.collapse(*self.carry(x, None, *args, **kwargs))

    def carry(self, x: Tensor, pre: Tensor | None, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The streams and the pre for the next stack, such as a pipeline's next stage. The first takes None."""
        checks.floating("x", x)
        if pre is None:
            pre = x.new_zeros(x.shape[:-1], dtype=compute_dtype(x.dtype))
            pre[..., :1] = 1
        checks.shape("pre", pre, x.shape[:-1], x)
        x, own = self._run(x, pre.to(compute_dtype(x.dtype)), args, kwargs)
        return x, own.reshape(x.shape[:-1])

    @staticmethod
    def collapse(x: Tensor, pre: Tensor) -> Tensor:
        return weigh_streams(x, pre)


def _carried(connection: Any, x: Tensor, pre: Tensor, args: Any, kwargs: Any) -> tuple[Tensor, Tensor]:
    carry = Carry(pre)
    x = connection(x, *args, _carry=carry, **kwargs)
    if carry.pre is None or (x.requires_grad and not carry.had_grad):
        raise UsageError(
            "a single-pass connection's pre did not come back with its gradient: pass further keywords on to "
            "HyperConnection.forward, and checkpoint with use_reentrant=False"
        )
    return x, carry.pre
