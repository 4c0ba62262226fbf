"""The optimisers that `optim.*` describes, and their learning-rate schedule."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

import mhc
from mhc.backends.npu.adamw import fused_adamw_works
from mhc.config.schema import OptimConfig
from mhc.nn import HyperConnection, Router
from mhc.nn.streams import residual_parameters
from mhc.training.muon import Muon

NOT_FOR_MUON = (nn.Embedding, nn.Conv1d, nn.Conv2d, Router)


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a fall to `final_fraction`. It has no state, so it resumes exactly."""

    shape: str
    warmup_steps: int
    total_steps: int
    final_fraction: float
    decay_fraction: float

    def factor(self, step: int) -> float:
        """The part of the peak learning rate for `step`, which counts from 0."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        start = float(self.warmup_steps)
        if self.shape == "wsd":
            start = max(start, self.total_steps * (1 - self.decay_fraction))
        progress = min(1.0, max(0.0, step - start) / max(1.0, self.total_steps - start))
        left = (1 + math.cos(math.pi * progress)) / 2 if self.shape == "cosine" else 1 - progress
        return self.final_fraction + (1 - self.final_fraction) * left


def build_schedule(optim: OptimConfig, max_steps: int) -> Schedule:
    total_steps = optim.total_steps or max_steps
    return Schedule(optim.schedule, optim.warmup_steps, total_steps, optim.final_fraction, optim.decay_fraction)


def hidden_matrices(model: nn.Module, head: Tensor | None) -> list[Tensor]:
    """The weights that Muon trains: the matrices of attention, of MLPs and of experts.

    That is every matrix but those of embeddings, the `head`, routers, connections, norms and convolutions, and those
    that the outermost module holds itself, such as a table of positions.
    """
    inner = [(name, module) for name, module in model.named_modules() if name]
    others = {head, *model.parameters(recurse=False), *residual_parameters(model)}
    others.update(weight for name, weight in model.named_parameters() if name.endswith("bias"))  # [experts, width]
    for name, module in inner:
        if isinstance(module, HyperConnection):  # Stored runs have Muon's state for the layers that a subclass adds.
            others -= {
                weight for layer in module.children() if layer is not module.branch for weight in layer.parameters()
            }
            others.discard(getattr(module, "fn", None))  # And for a stock connection's matrix, patched or not.
        by_name = re.search(r"Norm|Router$", type(module).__name__) or name.endswith(("mlp.gate", ".router"))
        if by_name or isinstance(module, NOT_FOR_MUON):
            others.update(module.parameters(recurse=False))
        if isinstance(module, Router) and module.projection is not None:
            others.update(module.projection.parameters())
    return [
        weight for weight in model.parameters() if weight.ndim >= 2 and weight.requires_grad and weight not in others
    ]


class Combined(Optimizer):
    """Optimisers over different parameters, as one: Lightning then counts, and unscales, a step once.

    fp16's loss scaler so unscales the gradients and skips a step itself. It would leave both to a bare fused AdamW,
    whose kernel on an NPU does neither.
    """

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        for part in parts:
            part.state = self.state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = closure() if closure else None
        # Lightning keeps autocast on for the whole training step.
        with torch.autocast(self.param_groups[0]["params"][0].device.type, enabled=False):
            for part in self.parts:
                part.step()
        return result


def build_optimizer(model: nn.Module, optim: OptimConfig, head: Tensor | None) -> Combined:
    """AdamW alone, or Muon and then AdamW. Each group's `peak_lr` is what the schedule scales."""
    groups = mhc.param_groups(model, optim.weight_decay)
    parts: list[Optimizer] = []
    adamw_lr = optim.lr
    if optim.name == "muon":
        matrices = hidden_matrices(model, head)
        parts.append(Muon(matrices, optim.lr, optim.momentum, optim.weight_decay, optim.newton_schulz_steps))
        taken = set(matrices)
        groups = [{**group, "params": [p for p in group["params"] if p not in taken]} for group in groups]
        adamw_lr = optim.adamw_lr
    first, second = optim.betas
    device = next(model.parameters()).device
    fused = device.type in ("cpu", "cuda", "mps") or (device.type == "npu" and fused_adamw_works(device))
    groups = [group for group in groups if group["params"]]
    if groups:
        parts.append(AdamW(groups, adamw_lr, (float(first), float(second)), optim.eps, fused=fused or None))
    optimizer = Combined(*parts)
    for group in optimizer.param_groups:
        group["peak_lr"] = group["lr"]
    return optimizer
