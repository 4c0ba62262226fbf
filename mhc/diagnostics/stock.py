"""Measuring the experts of a transformers model, from what they are called with.

Shapes: x [T, dim]; expert_idx [T, k]; real [T]. Each family scores its experts in its own way, so there is no entropy.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from mhc.backends.portable.router import count_slots
from mhc.diagnostics.measures import Totals, quant_totals


def are_experts(module: nn.Module) -> bool:
    """Whether `patch_model` has put this module's experts on our kernels."""
    return "mhc_quant" in vars(module)


def inputs(experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """x and expert_idx, whatever a family calls them."""
    x, expert_idx, *_ = inspect.signature(experts.forward).bind(*args, **kwargs).args
    return x, expert_idx


def totals(experts: Any, x: Tensor, expert_idx: Tensor, real: Tensor) -> Totals:
    count = getattr(experts, "num_experts", None) or len(experts.down_proj)
    chosen = torch.where(real[:, None] & (expert_idx < count), expert_idx, -1)  # Higher ids run no expert.
    found = {"tokens": real.sum(), "slots": count_slots(chosen.flatten(), count).long()}
    return found if experts.mhc_quant == "none" else found | quant_totals(x, experts.mhc_quant, real)
