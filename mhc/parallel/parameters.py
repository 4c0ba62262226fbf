"""Parameters that FSDP does not look after, or not alone: the experts, and those that it cannot take.

They are DTensors like the rest, so that optimisers and checkpoints treat all parameters alike.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from mhc.parallel.gradients import Reducer

ToLocal = Callable[[Any], Tensor]


def distribute(weight: Tensor, mesh: DeviceMesh, *, split: bool) -> nn.Parameter:
    """`weight`, which is equal on all ranks, as a DTensor: whole on each, or split over the mesh's last axis."""
    part = weight.detach()
    if split:
        part = part.chunk(mesh.shape[-1])[mesh.get_local_rank(mesh.ndim - 1)]
    part = part.to("meta" if part.is_meta else mesh.device_type, copy=True).contiguous()
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0) if split else Replicate()]
    return nn.Parameter(DTensor.from_local(part, mesh, placements), weight.requires_grad)


def replace(model: nn.Module, new: Mapping[Tensor, nn.Parameter]) -> None:
    """Replace weights wherever they occur, so that tied ones stay tied."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in new:
                setattr(module, name, new[weight])


@torch.compiler.disable
def local(
    reducer: Reducer, replicas: dist.ProcessGroup | None, senders: int, weight: DTensor, *, fresh: bool = False
) -> Tensor:
    """This rank's part of a weight. Its gradient will be that of the mean of all ranks' losses.

    replicas: the ranks that hold the same part, unless FSDP averages over them.
    senders: how many ranks' tokens reach this part, whose gradients it has therefore summed already.
    fresh: nothing else holds the gradient that will arrive, so it can be scaled in place.
    """
    part = weight.to_local()
    if part.requires_grad and torch.is_grad_enabled():
        if senders > 1:
            part.register_hook(lambda grad: None if grad is None else grad.div_(senders) if fresh else grad / senders)
        if replicas is not None and replicas.size() > 1:
            reducer.watch(weight, replicas)
    return part


def expose_as_local(module: nn.Module, names: Collection[str], to_local: ToLocal) -> None:
    """Make these attributes give plain tensors, for the module's own code. `parameters()` still gives the DTensors."""

    def get(name: str, module: nn.Module) -> Tensor:
        return to_local(dict(module.named_parameters(recurse=False, remove_duplicate=False))[name])

    module.__class__ = type(type(module).__name__, (type(module),), {n: property(partial(get, n)) for n in names})
