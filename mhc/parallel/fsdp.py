"""Which FSDP unit gathers each weight, on which mesh and in which dtype."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import Shard

from mhc.nn import HyperConnection, MoE, ReduceStreams, Router
from mhc.parallel.blocks import make_unit

PRECISE = (HyperConnection, ReduceStreams, Router, nn.Embedding)


def apply_fsdp(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    layers: Sequence[MoE],
    mesh: DeviceMesh,
    expert_mesh: DeviceMesh | None,
    ours: set[Tensor],
    gather_dtype: torch.dtype | None,
    stay_gathered: bool,
) -> list[nn.Module]:
    """Make units of the model, its `blocks` (inner ones first), and the `layers` whose experts FSDP also shards.

    A weight goes to the innermost unit that has it, except for `ours`, which FSDP leaves alone. The model's own unit
    keeps its weights' dtype, so with a `gather_dtype` it takes all that must stay precise.
    """
    owner: dict[Tensor, nn.Module | None] = dict.fromkeys(model.parameters(), model)
    for block in reversed(blocks):
        owner |= dict.fromkeys(block.parameters(), block)
    if gather_dtype is not None:
        for module in model.modules():
            own = module.parameters(recurse=False)
            owner |= {weight: model for weight in own if isinstance(module, PRECISE) or weight.ndim < 2}
    owner |= dict.fromkeys(ours)
    for layer in layers:
        owner |= dict.fromkeys(layer.experts.parameters(), layer)

    # Outer units first, as FSDP does not look inside one that exists.
    units = list(dict.fromkeys([model, *reversed(blocks), *layers]))
    for unit in units:
        options: dict[str, Any] = {"reshard_after_forward": False} if stay_gathered else {}
        if gather_dtype is not None and unit is not model:
            options["mp_policy"] = MixedPrecisionPolicy(gather_dtype, torch.float32, cast_forward_inputs=False)
        if unit in layers:
            assert expert_mesh is not None
            options["mesh"] = expert_mesh[(expert_mesh.mesh_dim_names or ())[:2]]
            options["shard_placement_fn"] = partial(_expert_placement, expert_mesh)
        ignored = {weight for weight in unit.parameters() if owner.get(weight) is not unit}
        make_unit(unit, **{"mesh": mesh} | options, ignored_params=ignored)
    model.register_forward_hook(_reshard_after_inference)
    return units


def expert_axis(shape: Sequence[int], experts: int, shards: int) -> int | None:
    """The axis along which FSDP can evenly split the experts that one of `experts` ranks has."""
    sizes = [shape[0] // experts, *shape[1:]]
    return next((axis for axis, size in enumerate(sizes) if size % shards == 0), None)


def _expert_placement(mesh: DeviceMesh, weight: Tensor) -> Shard:
    return Shard(expert_axis(weight.shape, mesh.shape[2], mesh.shape[1]) or 0)


def _reshard_after_inference(model: nn.Module, inputs: Any, output: Any) -> None:
    """FSDP may keep weights whole until backward. An optimiser made or stepped meanwhile would miss those copies."""
    if not torch.is_grad_enabled():
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()
