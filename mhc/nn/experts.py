"""SwiGLU feed-forward blocks: the routed experts, and one that every token goes through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mhc import ops
from mhc.backends.portable.routing import widen
from mhc.nn.dispatcher import Rows
from mhc.ops import checks
from mhc.ops.library import product_dtype
from mhc.ops.moe.routed import Received
from mhc.ops.moe.steps import TRAINABLE_QUANTS


class _Weights(nn.Module):
    def __init__(self, leading: tuple[int, ...], dim: int, hidden_dim: int, limit: float | None) -> None:
        super().__init__()
        checks.integer("dim", dim)
        checks.integer("hidden_dim", hidden_dim)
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
    """SwiGLU experts, with `gate_up` [E, 2*hidden_dim, dim], gate first, and `down` [E, dim, hidden_dim].

    `lora` may be set to a module or function that returns an `mhc.ops.LoRA`, or None, for each of the two.
    """

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        num_experts: int,
        *,
        quant: str = "none",
        limit: float | None = None,
        expert_quant: str = "none",
    ) -> None:
        checks.integer("num_experts", num_experts)
        checks.one_of("quant", quant, TRAINABLE_QUANTS)
        checks.one_of("expert_quant", expert_quant, TRAINABLE_QUANTS)
        super().__init__((num_experts,), dim, hidden_dim, limit)
        self.num_experts, self.quant, self.expert_quant = num_experts, quant, expert_quant
        self.lora: Callable[[], tuple[ops.LoRA | None, ops.LoRA | None]] | None = None

    def forward(self, x: Tensor, expert_idx: Tensor, weights: Tensor, received: Received | None = None) -> Tensor:
        """x [T, dim], with ids and weights [T, k] -> [T, dim]. A slot with id -1 adds nothing."""
        settings = {"quant": self.quant, "limit": self.limit, "expert_quant": self.expert_quant, "received": received}
        if self.lora is not None:
            settings |= dict(zip(("gate_up_lora", "down_lora"), self.lora(), strict=True))  # type: ignore[arg-type]
        return ops.routed_swiglu(x, expert_idx, weights, self.gate_up, self.down, **settings)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        quants = f"quant={self.quant!r}, expert_quant={self.expert_quant!r}"
        return f"{super().extra_repr()}, num_experts={self.num_experts}, {quants}"


def sorted_rows(rows: Rows, num_experts: int, quant: str) -> ops.Dispatched:
    """One dequantised row for each slot, sorted by expert, with a straight-through gradient."""
    x = rows.x.to(product_dtype(rows.x))
    if rows.received is not None:
        _, values, scales = rows.received
        x, quant = x if values is None or scales is None else x + widen(values, scales, x.dtype), "none"
    return ops.dispatch(x, rows.expert_idx, num_experts, quant=quant, dequantize=True, check_ids=False)


def run_own_experts(experts: nn.Module, num_experts: int, quant: str, every_slot: bool, *arguments: Any) -> Tensor:
    """`Experts.forward` for a module with `forward(rows [R, dim], counts [E])`, where R is the sum of the counts."""
    rows = Rows(*arguments)
    sent = sorted_rows(rows, num_experts, quant)
    if rows.received is not None:
        sent.rows = sent.rows[: rows.received.slots]
    elif not every_slot:
        sent.rows = sent.rows[: sent.counts.sum().item()]
    out = experts(sent.rows, sent.counts)
    checks.floating("what the experts return", out)
    checks.shape("what the experts return", out, sent.rows.shape, sent.rows)
    return ops.combine(out.to(sent.rows.dtype), sent.dest, rows.weights, check_dest=False)
