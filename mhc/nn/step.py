"""What a training loop does for these layers: add their losses, move their biases, and group their parameters."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mhc.errors import UsageError
from mhc.nn.router import Router
from mhc.nn.router_state import Entry, LossScale
from mhc.ops import checks
from mhc.ops.library import full_precision


def _routers(model: nn.Module) -> list[Router]:
    return [module for module in model.modules() if isinstance(module, Router)]


def aux_loss(model: nn.Module) -> Tensor:
    """The sum of the routers' weighted losses from their training calls since it was last read, or 0.

    With a loss of scope "global", every rank of the balance group must call it.
    """
    calls: list[tuple[Router, Entry]] = []
    losses: list[Any] = []
    for router in _routers(model):
        calls += [(router, entry) for entry in router.state.take()]
        if router.state.assigned is not None:
            losses.append(router.state.assigned)
            router.state.assigned = None
    # An attached loss gets its gradient in the recomputation.
    if any(entry.lacks_graph and r.trains and r.state.loss_scale is None for r, entry in calls):
        raise UsageError(
            "a router ran under reentrant activation checkpointing, where its loss can have no gradient: "
            "checkpoint with use_reentrant=False"
        )
    if not (calls or losses):
        return torch.zeros((), dtype=torch.float32, device=next((p.device for p in model.parameters()), None))
    losses += [entry.routing.loss for router, entry in calls if not router.pools_ranks]
    pooled = [(router, entry) for router, entry in calls if router.pools_ranks]
    counts = _summed([(entry.slots, router.state.group) for router, entry in pooled])
    for (router, entry), global_counts in zip(pooled, counts, strict=True):
        with full_precision(global_counts.device):
            losses.append(router.loss_of(entry.routing, global_counts))
    return torch.stack([loss.to(losses[0].device) for loss in losses]).sum()


def attach_losses(model: nn.Module, scale: LossScale | None) -> None:
    """For a trainer that does not add `aux_loss`: backward through a router now also backpropagates its loss.

    scale: gives the loss's gradient, from a tensor that holds 1, during each backward pass. None ends the attachment.
    A loss of scope "global" is not attached, since it needs the collective in `aux_loss`.
    """
    for router in _routers(model):
        router.state.loss_scale = None if router.pools_ranks else scale


@torch.no_grad()
def update_balance(model: nn.Module, group: "dist.ProcessGroup | None" = None, *, frozen: bool = False) -> None:
    """Move each router's bias by the load it has seen since the last call. Call it once per optimiser step.

    Under torch.distributed, every rank of `group` (default: `set_balance_group`'s) must call it, to sum the loads.
    frozen: also move the bias of a router whose weight is frozen. No adapter file holds a bias, so save it yourself.
    """
    routers = _routers(model)
    moving = [(r, r.balancer) for r in routers if r.balancer is not None and (frozen or r.trains)]
    loads = [
        (
            router.bias.new_zeros(balancer.shape(router.num_experts), dtype=torch.int64)
            if router.state.load is None
            else router.state.load.to(router.bias.device),
            router.state.group if group is None else group,
        )
        for router, balancer in moving
    ]
    for (router, balancer), load in zip(moving, _summed(loads), strict=True):
        router.restore_float32()  # A 16-bit bias would round its steps away.
        router.bias += balancer.shift(load, router.top_k).to(router.bias)
    for router in routers:
        router.state.end_step()


def discard_balance(model: nn.Module) -> None:
    """Forget the load seen since the last `update_balance`, as after a step that was skipped."""
    for router in _routers(model):
        router.state.end_step()


def set_balance_group(model: nn.Module, group: "dist.ProcessGroup | None") -> None:
    """Sum these routers' counts over `group`, such as the ranks that hold one pipeline stage. None is all ranks."""
    for router in _routers(model):
        router.state.group = group


def _summed(counts: list[tuple[Tensor, "dist.ProcessGroup | None"]]) -> list[Tensor]:
    """Each tensor summed over its group, in one collective for each group."""
    sums = [tensor for tensor, _ in counts]
    if counts and dist.is_available() and dist.is_initialized():
        for group in dict.fromkeys(group for _, group in counts):
            members = [index for index, (_, own) in enumerate(counts) if own is group]
            joined = torch.cat([sums[index].flatten().to(sums[0].device) for index in members])
            dist.all_reduce(joined, group=group)
            for index, part in zip(members, joined.split([sums[i].numel() for i in members]), strict=True):
                sums[index] = part.view(sums[index].shape).to(sums[index].device)
    return sums


def param_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Two optimiser groups of the trainable parameters: those that decay, then those that do not.

    Norms, biases and other vectors do not. A connection's bias and scale are vectors, and decay would undo its start.
    """
    checks.number("weight_decay", weight_decay, zero=True)
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    exempt = {id(parameter) for norm in norms for parameter in norm.parameters(recurse=False)}
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": decay} for decay in (weight_decay, 0.0)]
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[parameter.ndim < 2 or id(parameter) in exempt or name.endswith("_bias")]["params"].append(parameter)
    return groups
