"""Which FSDP unit gathers each weight, on which mesh and in which dtype."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import Shard

from mhc import private
from mhc.models import Transformer
from mhc.nn import MoE, Router
from mhc.nn.streams import residual_parameters
from mhc.parallel.blocks import find_blocks
from mhc.parallel.dynamic import is_static
from mhc.parallel.experts import has_experts, split_weights
from mhc.parallel.mesh import Mesh
from mhc.parallel.stages import Stage


def block_units(model: nn.Module, mesh: Mesh) -> list[nn.Module]:
    """The blocks that become units. A tied weight must lie in one unit with all of its users."""
    blocks = find_blocks(model)
    if mesh.size("shard") == 1 and not is_static(model):
        # Units would save no memory, and every rank would have to run them. With an MoE it must anyway.
        is_moe = has_experts if mesh.experts is not None else lambda part: isinstance(part, MoE)
        blocks = [block for block in blocks if any(map(is_moe, block.modules()))]
    everywhere = _uses(model)
    return [block for block in blocks if all(everywhere[weight] == count for weight, count in _uses(block).items())]


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def assign_weights(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    layers: Sequence[nn.Module],
    ignored: set[Tensor],
    gather_dtype: torch.dtype | None,
) -> dict[nn.Module, set[Tensor]]:
    """The weights of each unit, outer ones first: the model, its `blocks`, and `layers` whose experts FSDP shards.

    The model's own unit keeps its weights' dtype, so with a `gather_dtype` it takes all that must stay precise.
    """
    owner: dict[Tensor, nn.Module | None] = dict.fromkeys(model.parameters(), model)
    for block in blocks:
        owner |= dict.fromkeys(block.parameters(), block)
    if gather_dtype is not None:
        owner |= dict.fromkeys(_precise(model), model)
    owner |= dict.fromkeys(ignored)
    for layer in layers:
        owner |= dict.fromkeys(split_weights(layer), layer)
    return {unit: {w for w in unit.parameters() if owner[w] is unit} for unit in (model, *blocks, *layers)}


def _precise(model: nn.Module) -> set[Tensor]:
    """The weights that autocast does not round."""
    precise = residual_parameters(model) | {weight for weight in model.parameters() if weight.ndim < 2}
    for module in model.modules():
        if isinstance(module, Router | nn.Embedding):
            precise.update(module.parameters())
    return precise


def apply_fsdp(
    model: Any,
    units: Mapping[nn.Module, set[Tensor]],
    layers: Sequence[nn.Module],
    mesh: Mesh,
    gather_dtype: torch.dtype | None,
    stay_gathered: bool,
) -> None:
    """Shard what `assign_weights` gave. Outer units go first, as FSDP does not look inside one that exists."""
    for unit in units:
        routers = [module for module in unit.modules() if isinstance(module, Router)]
        unit.register_forward_hook(partial(_show_outputs, routers))
    if packs := isinstance(model, Transformer | Stage):  # FSDP's hook will lie between this one and its opposite.
        model.register_forward_pre_hook(_unwrap_documents, with_kwargs=True, prepend=True)
    if model.dynamic_graph is not None:
        model.dynamic_graph.hook_within()
    for unit, weights in units.items():
        options: dict[str, Any] = {"mesh": mesh.dense} | ({"reshard_after_forward": False} if stay_gathered else {})
        if gather_dtype is not None and unit is not model:
            options["mp_policy"] = MixedPrecisionPolicy(gather_dtype, torch.float32, cast_forward_inputs=False)
        if unit in layers:
            assert mesh.experts is not None
            options["mesh"] = mesh.experts[(mesh.experts.mesh_dim_names or ())[:2]]
            options["shard_placement_fn"] = partial(_expert_placement, mesh)
        fully_shard(unit, **options, ignored_params={weight for weight in unit.parameters() if weight not in weights})
        unit.register_forward_hook(_own_output)
    if model.dynamic_graph is not None:
        model.dynamic_graph.hook_around()
    model.register_forward_hook(_reshard_after_inference)
    if packs:
        model.register_forward_pre_hook(_wrap_documents, with_kwargs=True, prepend=True)


def register_forward_method(model: Any, name: str) -> None:
    """Let a method of a sharded model, such as `loss`, be called in place of its forward."""
    if model.dynamic_graph is None:
        register_fsdp_forward_method(model, name)
    else:
        model.dynamic_graph.register_method(name)


def expert_axis(shape: Sequence[int], experts: int, shards: int) -> int | None:
    """The axis along which FSDP can evenly split the experts that one of `experts` ranks has."""
    sizes = [shape[0] // experts, *shape[1:]]
    return next((axis for axis, size in enumerate(sizes) if size % shards == 0), None)


def _expert_placement(mesh: Mesh, weight: Tensor) -> Shard:
    return Shard(expert_axis(weight.shape, mesh.size("expert"), mesh.size("expert_shard")) or 0)


class _StaysPut:
    """FSDP moves a model's tensor arguments to its device, with a host sync. Documents are packed best on the host."""

    def __init__(self, document_ids: Tensor) -> None:
        self.document_ids = document_ids


@torch.compiler.disable
def _wrap_documents(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    documents = kwargs.get("document_ids")
    return None if documents is None else (args, kwargs | {"document_ids": _StaysPut(documents)})


@torch.compiler.disable
def _unwrap_documents(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    wrapped = kwargs.get("document_ids")
    return (args, kwargs | {"document_ids": wrapped.document_ids}) if isinstance(wrapped, _StaysPut) else None


@torch.compiler.disable
def _show_outputs(routers: list[Router], unit: nn.Module, inputs: Any, output: Any) -> tuple[Any, list[Any]]:
    """FSDP starts a unit's backward from hooks on its outputs. Backward may start from the routers' losses alone."""
    routings = [entry.routing for router in routers for entry in router.state.waiting()]
    return _without_views(output), [(routing.loss, routing.logits, routing.scores) for routing in routings]


def _own_output(unit: nn.Module, inputs: Any, outputs: tuple[Any, list[Any]]) -> Any:
    return outputs[0]


def _without_views(output: Any) -> Any:
    """Changing a view in place would drop FSDP's hook on it."""
    return private.map_tensors(lambda out: out.clone() if out.requires_grad and private.is_view(out) else out, output)


def _reshard_after_inference(model: nn.Module, inputs: Any, output: Any) -> None:
    """FSDP may keep weights whole until backward. An optimiser made or stepped meanwhile would miss those copies."""
    if not torch.is_grad_enabled():
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()
