"""The four quantised exchanges, written as a formula for one process."""

import torch
from torch import nn
from torch.nn import functional as F


def rounded(x, quant):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-300) / {"int8": 127, "fp8": 448}[quant]
    codes = (x / scale).round() if quant == "int8" else (x / scale).to(torch.float8_e4m3fn).to(x.dtype)
    return codes * scale


class Crossing(torch.autograd.Function):
    """Rounds the rows on the way forward, and their gradient on the way back."""

    @staticmethod
    def forward(ctx, x, quant):
        ctx.quant = quant
        return rounded(x, quant)

    @staticmethod
    def backward(ctx, grad):
        return rounded(grad, ctx.quant), None


class QuantizedEverywhere(nn.Module):
    def __init__(self, experts, ranks):
        super().__init__()
        self.gate_up, self.down, self.quant, self.ranks = experts.gate_up, experts.down, experts.quant, ranks

    def forward(self, x, expert_idx, weights):
        out = 0
        for held in torch.arange(len(self.down)).chunk(self.ranks):
            arrived, total = Crossing.apply(x, self.quant), 0
            for expert in held:
                gate, up = F.linear(arrived, self.gate_up[expert]).chunk(2, -1)
                weight = (weights * (expert_idx == expert)).sum(-1, keepdim=True)
                total = total + weight * F.linear(F.silu(gate) * up, self.down[expert])
            out = out + Crossing.apply(total, self.quant)
        return out
