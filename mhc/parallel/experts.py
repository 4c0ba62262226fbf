"""Experts that are sharded over ranks. They compute as they would on one device, on this rank's part of each weight."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mhc.errors import UsageError
from mhc.nn import MoE
from mhc.parallel.exchange import AllToAllDispatcher
from mhc.parallel.parameters import ToLocal


def shard_experts(
    layer: MoE, group: dist.ProcessGroup, to_local: ToLocal, *, chunks: int = 1, quantize_all: bool = False
) -> None:
    """Send the layer's tokens over `group`. Its experts' weights are by now DTensors split by expert."""
    layer.dispatcher = AllToAllDispatcher(group, layer.router.num_experts, chunks=chunks, quantize_all=quantize_all)
    layer.experts.register_forward_pre_hook(partial(_show_local_weights, to_local))
    layer.experts.register_forward_hook(_hide_local_weights, always_call=True)
    if not layer.own_experts:
        layer.experts.register_forward_pre_hook(_refuse_unsent_tokens, with_kwargs=True)


def _refuse_unsent_tokens(experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Their ids would count the experts of all ranks, and be taken for this rank's."""
    if len(args) < 4 and kwargs.get("received") is None:
        raise UsageError("a rank has only some of a sharded layer's experts: call the MoE, with expert_idx= if need be")


def _weights(experts: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    own = ((part, part.named_parameters(recurse=False, remove_duplicate=False)) for part in experts.modules())
    return [(part, name, weight) for part, named in own for name, weight in named if isinstance(weight, DTensor)]


def _show_local_weights(to_local: ToLocal, experts: nn.Module, inputs: Any) -> None:
    """An attribute hides the parameter of its name from the module's code, but not from `parameters()`."""
    for part, name, weight in _weights(experts):
        vars(part)[name] = to_local(weight)


def _hide_local_weights(experts: nn.Module, inputs: Any, output: Any) -> None:
    for part, name, _ in _weights(experts):
        vars(part).pop(name, None)
