"""Parameters that FSDP does not look after: the experts, and those that it cannot take.

They are DTensors on FSDP's own mesh, so optimisers, `clip_grad_norm_` and checkpoints treat all parameters alike.
"""

from collections.abc import Collection
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

# The mesh's axes. Neighbouring ranks make up a SHARD group, so tokens cross the fastest links.
REPLICATE, SHARD = "replicate", "shard"


def distribute(weight: nn.Parameter, mesh: DeviceMesh, *, split: bool) -> nn.Parameter:
    """`weight`, which is equal on all ranks, as a DTensor: whole on each, or split along its first axis."""
    part = weight.detach()
    if split:
        part = part.chunk(mesh[SHARD].size())[mesh.get_local_rank(SHARD)]
    part = part.to("meta" if part.is_meta else mesh.device_type, copy=True).contiguous()
    placements = [Replicate(), Shard(0) if split else Replicate()]
    return nn.Parameter(DTensor.from_local(part, mesh, placements), weight.requires_grad)


def local(weight: Tensor) -> Tensor:
    """This rank's part of a `distribute`d weight. Its gradient will be that of the mean of all ranks' losses."""
    assert isinstance(weight, DTensor)
    part = weight.to_local()
    if part.requires_grad and torch.is_grad_enabled():
        part.register_hook(partial(_average, weight.device_mesh, weight.placements[1].is_shard()))
    return part


def _average(mesh: DeviceMesh, split: bool, grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return None
    # An expert has seen its whole SHARD group's tokens, so its gradient is already their sum:
    # the divisor counts all ranks, not only the replicas.
    grad = (grad / mesh.size()).contiguous()
    group = mesh.get_group(REPLICATE) if split else None
    if dist.get_world_size(group) > 1:
        dist.all_reduce(grad, group=group)
    return grad


def expose_as_local(module: nn.Module, names: Collection[str]) -> None:
    """Make these attributes give plain tensors, for the module's own code. `parameters()` still gives the DTensors."""
    getters = {name: property(partial(_local_attribute, name)) for name in names}
    module.__class__ = type(type(module).__name__, (type(module),), getters)


def _local_attribute(name: str, module: nn.Module) -> Tensor:
    weight = module._parameters[name]
    assert weight is not None
    return local(weight)
