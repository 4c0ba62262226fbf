"""Hyper-connections: several residual streams round a branch.

Shapes: streams [..., n, dim]; a branch's input and output [..., dim]; pre, post [..., n]; res [..., n, n].
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mhc.backends.interface import Mixing, part_sizes
from mhc.errors import UsageError
from mhc.nn.precision import KeepsFloat32, assign, wide_empty
from mhc.nn.recomputation import recomputing
from mhc.nn.streams import check_streams
from mhc.ops import checks
from mhc.ops import streams as ops
from mhc.ops.replay import Trail
from mhc.ops.streams import ReadState

Observer = Callable[["HyperConnection", ReadState], None]


class HyperConnection(KeepsFloat32):
    """A residual connection over `streams` streams. Per token, with v the streams joined end to end:

        z      = weight @ v / sqrt(mean(v^2) + norm_eps)
        pre    = sigmoid(scale[0] * z_pre + bias_pre) + eps
        post   = 2 * sigmoid(scale[1] * z_post + bias_post)
        res    = sinkhorn(scale[2] * z_res + bias_res)
        out[j] = sum_i res[i, j] * x[i] + post[j] * branch(sum_i pre[i] * x[i])

    That is kind "mhc". In "hc" all three are just `scale * z + bias`; in "identity" res is I; in "lite" it
    is a softmax-weighted sum of the permutation matrices. Every kind starts as a plain residual.
    Give consecutive connections consecutive `layer_index`es, so that they start by reading different streams.
    """

    def __init__(
        self,
        dim: int,
        branch: Callable[..., Tensor] | None = None,
        *,
        streams: int = 4,
        layer_index: int = 0,
        kind: str = "mhc",
        sinkhorn_iters: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.dim, self.streams, self.layer_index = dim, streams, layer_index
        self.kind, self.sinkhorn_iters, self.eps, self.norm_eps = kind, sinkhorn_iters, eps, norm_eps
        checks.whole("dim", dim)
        checks.whole("layer_index", layer_index, 0)
        ops.check_mixing(streams, self.mixing)
        if branch is not None and not callable(branch):
            raise UsageError(f"branch must be a module or a function, not {branch!r}")
        self.branch = branch
        sizes = part_sizes(kind, streams)
        self.weight = nn.Parameter(wide_empty(sum(sizes), streams * dim))
        self.bias = nn.Parameter(wide_empty(sum(sizes)))
        self.scale = nn.Parameter(wide_empty(len(sizes)))
        self._observers: OrderedDict[int, Observer] = OrderedDict()
        self.reset_parameters()

    @property
    def mixing(self) -> Mixing:
        return Mixing(self.kind, self.sinkhorn_iters, self.eps, self.norm_eps)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start as a plain residual whose streams can part. This draws no random numbers."""
        self.weight.zero_()
        self.scale.fill_(0.01)
        assign(self.bias, self._first_bias())

    def _first_bias(self) -> Tensor:
        n = self.streams
        # With a uniform pre the streams would stay nearly equal, and res would learn nothing.
        pre = torch.full((n,), 0.3 / (n - 1), dtype=torch.float64, device="cpu")
        pre[self.layer_index % n] = 0.7
        identity = torch.diag(torch.ones_like(pre)).flatten()
        if self.kind == "hc":
            return torch.cat([pre, torch.ones_like(pre), identity])
        parts = [(pre - self.eps).logit(), torch.zeros_like(pre)]
        if self.kind == "mhc":
            parts.append(4 * identity)
        elif self.kind == "lite":  # The first permutation is the identity: give it 95% of the weight.
            parts.append(pre.new_zeros(math.factorial(n)))
            parts[-1][0] = math.log(19 * (math.factorial(n) - 1))
        return torch.cat(parts)

    def forward(self, x: Tensor, *args: Any, _trail: Trail | None = None, **kwargs: Any) -> Tensor:
        """Streams in, streams out. Further arguments go to the branch."""
        if self.branch is None:
            raise UsageError("this connection has no branch: give it one, or call its read and write yourself")
        h, state = self._read(x, ops.linked_read if _trail is None else _trail.read)
        y = self.branch(h, *args, **kwargs)
        return self.write(state, y) if _trail is None else _trail.write(state, y)

    def read(self, x: Tensor) -> tuple[Tensor, ReadState]:
        """The branch's input, and a state for `write`."""
        return self._read(x, ops.linked_read)

    def write(self, state: ReadState, y: Tensor) -> Tensor:
        """The new streams, from `read`'s state and the branch's output."""
        return ops.linked_write(state, y)

    def coefficients(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """pre, post and res for these streams, in fp32."""
        check_streams(x, self.streams, self.dim)
        pre, post, res = ops.coefficients(x, self.weight, self.bias, self.scale, self.mixing)
        return pre, post, res

    def register_observer(self, observer: Observer) -> RemovableHandle:
        """Call `observer(connection, state)` on each read that is no recomputation; state has x, post and res."""
        handle = RemovableHandle(self._observers)
        self._observers[handle.id] = observer
        return handle

    def _read(self, x: Tensor, read: Callable[..., tuple[Tensor, ReadState]]) -> tuple[Tensor, ReadState]:
        check_streams(x, self.streams, self.dim)
        h, state = read(x, self.weight, self.bias, self.scale, self.mixing)
        if self._observers and not recomputing():
            for observer in self._observers.values():
                with torch.no_grad():
                    observer(self, state)
        return h, state

    def extra_repr(self) -> str:
        return f"dim={self.dim}, streams={self.streams}, kind={self.kind!r}, layer_index={self.layer_index}"


class HyperSequential(nn.Module):
    """Connections in a row, with `nn.Sequential`'s state-dict keys. Further call arguments go to every branch.

    With `recompute`, backward keeps the streams only once every `sqrt(n L / (n + 2))` of the L connections,
    and gets the rest by replaying the mixing from the branches' outputs. No branch runs twice.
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
        replay = self.recompute and torch.is_grad_enabled()
        trail = None
        for index, connection in enumerate(self):
            n = connection.streams
            if replay and index % max(1, round(math.sqrt(n * len(self) / (n + 2)))) == 0:
                trail = Trail()
            x = connection(x, *args, _trail=trail, **kwargs)
        return x

    def extra_repr(self) -> str:
        return f"recompute={self.recompute}"
