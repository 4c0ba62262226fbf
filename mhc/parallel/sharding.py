"""Laying a model out over the ranks."""

import itertools
import math
from collections import Counter
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from mhc.errors import UsageError
from mhc.nn import Experts, MoE
from mhc.ops import checks
from mhc.parallel.blocks import shard_blocks
from mhc.parallel.experts import shard_experts
from mhc.parallel.parameters import REPLICATE, SHARD, distribute, expose_as_local

Model = TypeVar("Model", bound=nn.Module)


def shard_model(
    model: Model,
    experts: int = 1,
    *,
    device_type: str | None = None,
    quantize_all: bool = False,
    exchange_chunks: int = 1,
) -> Model:
    """Make `model` train in parallel on all ranks, in place, starting from rank 0's weights. Every rank calls this.

    Each rank then feeds it different data, and gets the gradient of the mean of the ranks' losses. Parameters
    become DTensors under the same names, so cast the model before this call and make its optimiser after.

    experts: groups of this many ranks share out each MoE's experts, and shard the other weights with FSDP2.
        The groups are replicas of each other, so 1 is plain data parallelism.
    device_type: where to train, such as "cuda". By default the accelerator that the model is on, or else the
        one that the process group's back end serves, or else the CPU.
    quantize_all: each layer's `quant` also holds for the return trip and both gradient exchanges.
    exchange_chunks: tokens travel in this many pieces, each while the experts compute another.
    """
    layers = {
        f"layer {name!r}" if name else "the model": layer
        for name, layer in model.named_modules()
        if isinstance(layer, MoE)
    }
    checks.whole("exchange_chunks", exchange_chunks)
    _check(model, layers, experts, quantize_all)
    shape = (dist.get_world_size() // experts, experts)
    mesh = init_device_mesh(device_type or _device_type(model), shape, mesh_dim_names=(REPLICATE, SHARD))
    _copy_from_first_rank(model, mesh.device_type)

    routed = [layer for layer in layers.values() if experts > 1]
    split = {weight for layer in routed for weight in layer.experts.parameters()}
    ours = _distribute(model, mesh, split, whole=_unfit_for_fsdp(model, split))
    for layer in routed:
        shard_experts(layer, mesh.get_group(SHARD), chunks=exchange_chunks, quantize_all=quantize_all)
    shard_blocks(model, mesh, ignored=ours)
    return model


def _check(model: nn.Module, layers: dict[str, MoE], experts: int, quantize_all: bool) -> None:
    """All that can be refused is refused before the model changes, and before any rank waits for another."""
    checks.whole("experts", experts)
    checks.one_of("quantize_all", quantize_all, (True, False))
    if not (dist.is_available() and dist.is_initialized()):
        raise UsageError(
            "shard_model needs a process group: start with torchrun, and call torch.distributed.init_process_group()"
        )
    if isinstance(model, FSDPModule) or any(isinstance(weight, DTensor) for weight in model.parameters()):
        raise UsageError("this model is already sharded: call shard_model once, on the whole model, in place of FSDP")
    if isinstance(model, nn.ModuleList | nn.ModuleDict | nn.parallel.DistributedDataParallel):
        raise UsageError(f"shard_model takes the module whose forward runs the layers, not a {type(model).__name__}")
    ranks = dist.get_world_size()
    common = math.gcd(ranks, *(layer.router.num_experts for layer in layers.values()))
    remedy = "choose from " + ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)
    if ranks % experts:
        raise UsageError(f"experts={experts} does not divide the number of ranks, {ranks}: {remedy}")
    if experts > 1 and not layers:
        raise UsageError(f"experts={experts}, but the model has no mhc.MoE layer to share out: use experts=1")
    for name, layer in layers.items():
        if layer.router.num_experts % experts:
            raise UsageError(
                f"experts={experts} ranks do not divide the {layer.router.num_experts} experts of {name}: {remedy}"
            )
        if experts > 1:
            _check_shardable(name, layer)
        if quantize_all and layer.quant == "none":
            raise UsageError(
                f"quantize_all extends a layer's quant to every exchange, but {name} has quant='none': "
                "set quant to int8 or fp8"
            )


def _check_shardable(name: str, layer: MoE) -> None:
    kind, count = type(layer.experts), layer.router.num_experts
    if not layer.own_experts and kind is not Experts:
        raise UsageError(
            f"the experts of {name} were replaced by a {kind.__name__}, which cannot be sharded: "
            "give it forward(rows, counts) and pass it as MoE(experts=...), or use experts=1"
        )
    for key, weight in layer.experts.named_parameters():
        if weight.shape[:1] != (count,):
            raise UsageError(
                f"the experts of {name} are sharded along each parameter's first axis, which must have their "
                f"{count} entries, but {key} has shape {list(weight.shape)}"
            )


def _device_type(model: nn.Module) -> str:
    for weight in model.parameters():
        if weight.device.type not in ("cpu", "meta"):
            torch.accelerator.set_device_index(weight.device)  # FSDP works on the current device.
            return weight.device.type
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    return accelerator.type if accelerator and backends.get(accelerator.type, "gloo") != "gloo" else "cpu"


@torch.no_grad()
def _copy_from_first_rank(model: nn.Module, device_type: str) -> None:
    """One tensor at a time, since the whole model may not fit the device."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta:
            values = tensor.detach().to(device_type).contiguous()
            dist.broadcast(values.view(-1).view(torch.int8), src=0)
            tensor.copy_(values)


def _unfit_for_fsdp(model: nn.Module, split: set[nn.Parameter]) -> set[nn.Parameter]:
    """FSDP takes no scalars, and only one dtype; a bf16 model keeps its connections in fp32."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        sizes[weight.dtype] += weight.numel()
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return {weight for weight in model.parameters() if weight.ndim == 0 or weight.dtype != usual} - split


def _distribute(
    model: nn.Module, mesh: DeviceMesh, split: set[nn.Parameter], whole: set[nn.Parameter]
) -> set[nn.Parameter]:
    """Replace these weights by DTensors wherever they occur, so that tied ones stay tied. Returns the new ones."""
    new = {weight: distribute(weight, mesh, split=weight in split) for weight in split | whole}
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for name, weight in own.items():
            if weight in new:
                setattr(module, name, new[weight])
        if names := [name for name, weight in own.items() if weight in whole]:
            expose_as_local(module, names)
    return set(new.values())
