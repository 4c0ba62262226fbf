"""Experts for the feed-forward blocks that are no SwiGLU, such as GPT-2's."""

import torch
from torch import Tensor, nn

from mhc import ops
from mhc.backends.portable.routing import row_experts


class MLPExperts(nn.Module):
    """`down(activation(up(x)))`, or if `gated`, `down(activation(gate(x)) * up(x))`, with biases or without.

    `up` is [E, hidden_dim, dim], or twice as tall with the gate first; `down` is [E, dim, hidden_dim].
    """

    def __init__(
        self, dim: int, hidden_dim: int, num_experts: int, activation: nn.Module, *, gated: bool, bias: bool
    ) -> None:
        super().__init__()
        self.activation, self.gated, width = activation, gated, (1 + gated) * hidden_dim
        self.up = nn.Parameter(torch.empty(num_experts, width, dim))
        self.down = nn.Parameter(torch.empty(num_experts, dim, hidden_dim))
        self.up_bias = nn.Parameter(torch.empty(num_experts, width)) if bias else None
        self.down_bias = nn.Parameter(torch.empty(num_experts, dim)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias in ((self.up, self.up_bias), (self.down, self.down_bias)):
            nn.init.uniform_(weight, -(weight.shape[-1] ** -0.5), weight.shape[-1] ** -0.5)
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Rows [R, dim], sorted by expert, with `counts` [E] for each -> [R, dim]."""
        expert = row_experts(counts, rows.shape[0])

        def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            y = ops.grouped_linear(x, weight, counts)
            return y if bias is None else y + bias.index_select(0, expert).to(y.dtype)

        hidden = linear(rows, self.up, self.up_bias)
        if self.gated:
            gate, up = hidden.chunk(2, -1)
            hidden = self.activation(gate) * up
        else:
            hidden = self.activation(hidden)
        return linear(hidden, self.down, self.down_bias)
