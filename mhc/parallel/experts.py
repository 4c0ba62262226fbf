"""Experts that are sharded over ranks. They compute as they would on one device, on this rank's part of each weight."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from mhc.errors import UsageError
from mhc.nn import Experts, MoE
from mhc.parallel import private
from mhc.parallel.exchange import AllToAllDispatcher
from mhc.parallel.parameters import ToLocal

Slots = list[tuple[nn.Module, str]]  # where weights are registered


def is_stock(module: nn.Module) -> bool:
    """Whether these are a transformers family's experts, which run the implementation that their config names."""
    return {"config", "has_bias", "is_transposed"} <= vars(module).keys()


def has_experts(module: nn.Module) -> bool:
    """Whether it is a layer of experts, which exchanges its tokens: an `MoE`, or stock experts without their router."""
    return isinstance(module, MoE) or is_stock(module)


def count_experts(layer: Any) -> int:
    return len(layer.down_proj) if is_stock(layer) else layer.router.num_experts


def quant_of(layer: Any) -> str:
    """How its tokens travel. Stock experts have that in their implementation's name, as in "mhc_int8"."""
    if not is_stock(layer):
        return layer.quant
    return next((q for q in ("int8", "fp8") if private.experts_implementation(layer).startswith(f"mhc_{q}")), "none")


def split_weights(layer: Any) -> list[Any]:
    """Those with a part for each expert. What stock experts share, such as a norm, is like any other weight."""
    if not is_stock(layer):
        return list(layer.experts.parameters())
    return [weight for weight in layer.parameters() if weight.ndim > 1 and len(weight) == count_experts(layer)]


def check_shardable(name: str, layer: Any) -> None:
    count = count_experts(layer)
    if is_stock(layer):
        _check_patched(layer)
        tensors = [*layer.named_buffers(), *((key, w) for key, w in layer.named_parameters() if w.ndim == 1)]
        if key := next((key for key, tensor in tensors if tensor.shape[:1] == (count,)), None):
            raise UsageError(f"the experts of {name} have a {key} that we cannot tell how to split: use experts=1")
        return
    if not layer.own_experts and (kind := type(layer.experts)) is not Experts:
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


def shard_experts(
    layer: Any, group: dist.ProcessGroup, to_local: ToLocal, *, chunks: int = 1, quantize_all: bool = False
) -> None:
    """Send the layer's tokens over `group`. Its `split_weights` are about to become DTensors split by expert."""
    layer.dispatcher = AllToAllDispatcher(group, count_experts(layer), chunks=chunks, quantize_all=quantize_all)
    experts = layer if is_stock(layer) else layer.experts
    split = set(split_weights(layer))
    slots = [
        (part, name)
        for part in experts.modules()
        for name, weight in part.named_parameters(recurse=False, remove_duplicate=False)
        if weight in split
    ]
    experts.register_forward_pre_hook(partial(_show_local_weights, to_local, slots))
    experts.register_forward_hook(partial(_hide_local_weights, slots), always_call=True)
    if is_stock(layer):
        experts.register_forward_pre_hook(_check_patched)
    elif not layer.own_experts:
        experts.register_forward_pre_hook(_refuse_unsent_tokens, with_kwargs=True)


def _check_patched(experts: nn.Module, *_: Any) -> None:
    if not (name := private.experts_implementation(experts)).startswith("mhc"):
        raise UsageError(
            f"{type(experts).__name__} runs transformers' {name!r} implementation, which sends no token to another "
            "rank: call mhc.integrations.transformers.patch_model(model) first"
        )


def _refuse_unsent_tokens(experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Their ids would count the experts of all ranks, and be taken for this rank's."""
    if len(args) < 4 and kwargs.get("received") is None:
        raise UsageError("a rank has only some of a sharded layer's experts: call the MoE, with expert_idx= if need be")


def _show_local_weights(to_local: ToLocal, slots: Slots, *_: Any) -> None:
    """An attribute hides the parameter of its name from the module's code, but not from `parameters()`."""
    for part, name in slots:
        vars(part)[name] = to_local(dict(part.named_parameters(recurse=False, remove_duplicate=False))[name])


def _hide_local_weights(slots: Slots, *_: Any) -> None:
    for part, name in slots:
        vars(part).pop(name, None)
