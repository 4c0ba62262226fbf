"""What a training loop does for these layers: add their losses, move their biases, and group their parameters."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mhc.errors import UsageError
from mhc.nn.router import Router
from mhc.ops import checks


def _routers(model: nn.Module) -> list[Router]:
    return [module for module in model.modules() if isinstance(module, Router)]


def aux_loss(model: nn.Module) -> Tensor:
    """The sum of the routers' weighted losses from their latest training forward, or 0. Reading clears them."""
    losses, lacks_graph = [], False
    for router in _routers(model):
        if router.loss is not None:
            losses.append(router.loss)
            lacks_graph |= router.loss_lacks_graph and router.weight.requires_grad
            router.loss = None
    if lacks_graph:
        raise UsageError(
            "a router ran under reentrant activation checkpointing, where its loss can have no gradient: "
            "checkpoint with use_reentrant=False"
        )
    if not losses:
        return torch.zeros((), device=next((p.device for p in model.parameters()), None))
    return torch.stack([loss.to(losses[0].device) for loss in losses]).sum()


@torch.no_grad()
def update_balance(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Move each router's bias by the load it has seen since the last call. Call it once per optimiser step.

    Under torch.distributed, every rank of `group` (default: all) must call it; their loads are summed.
    """
    balanced = [(router, router.balancer) for router in _routers(model) if router.balancer is not None]
    loads = [
        router.bias.new_zeros(balancer.shape(router.num_experts), dtype=torch.int64)
        if router.load is None
        else router.load
        for router, balancer in balanced
    ]
    if loads and dist.is_available() and dist.is_initialized():
        joined = torch.cat([load.flatten().to(loads[0].device) for load in loads])
        dist.all_reduce(joined, group=group)
        loads = [
            part.view(load.shape) for part, load in zip(joined.split([n.numel() for n in loads]), loads, strict=True)
        ]
    for (router, balancer), load in zip(balanced, loads, strict=True):
        router.bias += balancer.shift(load, router.top_k).to(router.bias)
    discard_balance(model)


def discard_balance(model: nn.Module) -> None:
    """Forget the load seen since the last `update_balance`, as after a step that was skipped."""
    for router in _routers(model):
        router.load = router.global_load = None


def param_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Two optimiser groups of the trainable parameters: those that decay, then those that do not.

    Norms and vectors do not. A connection's bias and scale are vectors, and decay would undo its start.
    """
    checks.number("weight_decay", weight_decay, zero=True)
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    exempt = {id(parameter) for norm in norms for parameter in norm.parameters(recurse=False)}
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": decay} for decay in (weight_decay, 0.0)]
    for parameter in model.parameters():
        if parameter.requires_grad:
            groups[parameter.ndim < 2 or id(parameter) in exempt]["params"].append(parameter)
    return groups
