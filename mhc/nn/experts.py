"""SwiGLU feed-forward blocks: the routed experts, and one that every token goes through."""

import torch
from torch import Tensor, nn

from mhc import ops
from mhc.ops import checks
from mhc.ops.routed import TRAINABLE_QUANTS


class _Weights(nn.Module):
    def __init__(self, leading: tuple[int, ...], dim: int, hidden_dim: int, limit: float | None) -> None:
        super().__init__()
        checks.whole("dim", dim)
        checks.whole("hidden_dim", hidden_dim)
        if limit is not None:
            checks.number("swiglu_limit", limit)
        self.dim, self.hidden_dim, self.limit = dim, hidden_dim, limit
        self.gate_up = nn.Parameter(torch.empty(*leading, 2 * hidden_dim, dim))
        self.down = nn.Parameter(torch.empty(*leading, dim, hidden_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Linear` does, for each matrix."""
        for weight in (self.gate_up, self.down):
            nn.init.uniform_(weight, -(weight.shape[-1] ** -0.5), weight.shape[-1] ** -0.5)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, hidden_dim={self.hidden_dim}"


class SwiGLU(_Weights):
    """[..., dim] -> [..., dim], with `gate_up` [2*hidden_dim, dim], gate first, and `down` [dim, hidden_dim]."""

    def __init__(self, dim: int, hidden_dim: int, *, limit: float | None = None) -> None:
        super().__init__((), dim, hidden_dim, limit)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(ops.swiglu(ops.linear(x, self.gate_up), self.limit), self.down)


class Experts(_Weights):
    """SwiGLU experts, with `gate_up` [E, 2*hidden_dim, dim], gate first, and `down` [E, dim, hidden_dim]."""

    def __init__(
        self, dim: int, hidden_dim: int, num_experts: int, *, quant: str = "none", limit: float | None = None
    ) -> None:
        checks.whole("num_experts", num_experts)
        checks.one_of("quant", quant, TRAINABLE_QUANTS)
        super().__init__((num_experts,), dim, hidden_dim, limit)
        self.num_experts, self.quant = num_experts, quant

    def forward(self, x: Tensor, expert_idx: Tensor, weights: Tensor) -> Tensor:
        """x [T, dim], with ids and weights [T, k] -> [T, dim]. A slot with id -1 adds nothing."""
        return ops.routed_swiglu(x, expert_idx, weights, self.gate_up, self.down, quant=self.quant, limit=self.limit)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_experts={self.num_experts}, quant={self.quant!r}"
