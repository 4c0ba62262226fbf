"""Inputs for the routed experts' op."""

import torch


def expert_inputs(tokens, dim, hidden, dtype, experts=5, k=2):
    """The last expert gets no token."""
    expert_idx = torch.rand(tokens, experts - 1).topk(k).indices
    gate_up, down = torch.randn(experts, 2 * hidden, dim) / dim**0.5, torch.randn(experts, dim, hidden) / hidden**0.5
    return [torch.randn(tokens, dim).to(dtype), expert_idx, torch.rand(tokens, k), gate_up.to(dtype), down.to(dtype)]
