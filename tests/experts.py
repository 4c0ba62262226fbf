"""Inputs for the routed experts' op, and its form with adapters."""

import torch

from mhc import ops, reference


def expert_inputs(tokens, dim, hidden, dtype, experts=5, k=2):
    """The last expert gets no token."""
    expert_idx = torch.rand(tokens, experts - 1).topk(k).indices
    gate_up, down = torch.randn(experts, 2 * hidden, dim) / dim**0.5, torch.randn(experts, dim, hidden) / hidden**0.5
    return [torch.randn(tokens, dim).to(dtype), expert_idx, torch.rand(tokens, k), gate_up.to(dtype), down.to(dtype)]


def adapter_inputs(dim, hidden, rank, experts=5):
    """a and b for gate_up, then for down."""
    shapes = (rank, dim), (2 * hidden, rank), (rank, hidden), (dim, rank)
    return [torch.randn(experts, *shape) / (2 * shape[1]) ** 0.5 for shape in shapes]


def with_adapters(x, expert_idx, weights, gate_up, down, a1, b1, a2, b2, **options):
    adapters = {"gate_up_lora": ops.LoRA(a1, b1, 2), "down_lora": ops.LoRA(a2, b2, 0.5)}
    return ops.routed_swiglu(x, expert_idx, weights, gate_up, down, **adapters, **options)


def merged_experts(x, expert_idx, weights, gate_up, down, a1, b1, a2, b2, **options):
    return reference.experts(x, expert_idx, weights, gate_up + 2 * b1 @ a1, down + 0.5 * b2 @ a2, **options)
