"""How much of a model a token uses, what that costs, and what a device could do."""

import functools
import re
import time
from typing import Any

import torch
from torch import Tensor, nn

from mhc.models import Transformer
from mhc.nn import MoE

# Lightning looks a GPU up by a part of its name, and would take an L40S for an L4 or an A4000 for an A40.
LISTED_GPUS = r"\b(H200|H100|A100|A40|A10G|A6000|L4|T4|V100S?|GeForce RTX)\b"


def active_parameters(model: nn.Module) -> int:
    """The parameters that one token uses: all but the routed experts that it does not choose."""
    shares = _expert_shares(model)
    return round(sum(weight.numel() * shares.get(weight, 1) for weight in model.parameters()))


def flops_per_token(model: nn.Module, seq_len: int) -> float:
    """Forward and backward, without recomputation: 6 for each active weight of a matmul, and attention's scores.

    Those cost `12 * layers * width * seq_len`, as in PaLM's MFU. A user's module may give the whole figure as
    `flops_per_token(seq_len)`; otherwise its attention's scores are left out.
    """
    if callable(own := getattr(model, "flops_per_token", None)):
        return float(own(seq_len))
    shares = _expert_shares(model)
    matrices: set[Any] = {
        weight
        for module in model.modules()
        if not isinstance(module, nn.Embedding)  # A look-up; but a head that is tied to it counts.
        for weight in module.parameters(recurse=False)
        if weight.ndim >= 2
    }
    if isinstance(model, Transformer):
        matrices.add(model.head.weight)
    return 6 * sum(weight.numel() * shares.get(weight, 1) for weight in matrices) + 12 * _widths(model) * seq_len


def peak_flops(device: torch.device, precision: str) -> float | None:
    """One device's FLOP/s: a GPU's by its data sheet, and the CPU's by a matmul on this process's threads."""
    dtype = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}.get(precision.split("-")[0])
    if device.type == "cuda" and re.search(LISTED_GPUS, torch.cuda.get_device_name(device)):
        from lightning.fabric.utilities.throughput import get_available_flops

        return get_available_flops(device, dtype or torch.float32)
    return _matmul_rate(torch.get_num_threads()) if device.type == "cpu" else None


@functools.cache
def _matmul_rate(threads: int) -> float:
    size, times = 512 if threads <= 4 else 2048, []
    matrix = torch.ones(size, size, dtype=torch.float32, device="cpu")
    for _ in range(5):
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def _expert_shares(model: nn.Module) -> dict[Tensor, float]:
    """The part of each routed experts' weight that a token uses."""
    shares: dict[Tensor, float] = {}
    if top_k := getattr(getattr(model, "config", None), "num_experts_per_tok", None):  # transformers' own experts
        experts = (weight for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3)
        shares = {weight: top_k / len(weight) for weight in experts}
    for layer in model.modules():
        if isinstance(layer, MoE):
            shares |= dict.fromkeys(layer.experts.parameters(), layer.router.top_k / layer.router.num_experts)
    return shares


def _widths(model: nn.Module) -> int:
    """The sum over layers of all query heads' width."""
    config: Any = getattr(model, "config", None)
    if isinstance(config, dict):
        return config.get("layers", 0) * config.get("dim", 0)
    heads = getattr(config, "num_attention_heads", 0)
    width = heads * (getattr(config, "head_dim", None) or 0) or getattr(config, "hidden_size", 0)
    return getattr(config, "num_hidden_layers", 0) * width if heads else 0
