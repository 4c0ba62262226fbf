"""PEFT's LoRA on experts, as two thin matmuls on the sorted rows.

PEFT wraps the experts once for each parameter in `target_parameters`, and each wrapper adds its `sBA` to the whole
weight for the length of a call. Here a wrapper lends the experts its factors for that call instead. Nothing is kept
between calls, so whatever PEFT does to its adapters meanwhile, such as merging or unloading them, holds.
"""

import sys
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mhc import ops
from mhc.integrations.transformers import experts as implementations
from mhc.integrations.transformers import private
from mhc.nn import Experts

# Which of the experts' two matmuls a parameter is.
MATMULS = {"gate_up_proj": 0, "up_proj": 0, "gate_up": 0, "down_proj": 1, "down": 1}


def patch_adapters(model: nn.Module, patched: Collection[nn.Module]) -> tuple[int, list[str]]:
    """Returns how many of PEFT's wrappers now use the sorted rows, and those on experts that do not, with the reason.

    patched: the experts and the MoEs that run on our kernels.
    """
    count, left = 0, []
    for wrapper in _wrappers_of_experts(model, patched):
        if reason := _obstacle(wrapper):
            left.append(f"PEFT's adapter on {wrapper.parameter_name} ({reason})")
        else:
            wrapper.forward, count = partial(_forward, wrapper), count + 1
    return count, left


def _wrappers_of_experts(model: nn.Module, patched: Collection[nn.Module]) -> Iterator[Any]:
    if "peft" in sys.modules:
        from peft.tuners.lora import ParamWrapper

        experts = {part for module in patched for part in getattr(module, "experts", module).modules()}
        wrappers = (module for module in model.modules() if isinstance(module, ParamWrapper))
        yield from (wrapper for wrapper in wrappers if wrapper.get_base_layer() in experts)


def _obstacle(wrapper: Any) -> str | None:
    experts, forward = wrapper.get_base_layer(), vars(wrapper).get("forward")
    if not hasattr(wrapper, "get_delta_factors"):
        return "upgrade peft"
    if not (isinstance(experts, Experts) or implementations.is_stock(experts) or hasattr(experts, "mhc_lora")):
        return "the code of these experts takes no adapters"
    if wrapper.parameter_name not in MATMULS:
        return "it is not one of the two matrices"
    if forward is not None and getattr(forward, "func", None) is not _forward:
        return "something else has replaced its forward"
    return None


def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    experts, active = wrapper.get_base_layer(), [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    idle = wrapper.disable_adapters or wrapper.merged or not active
    if idle or "adapter_names" in kwargs or not _takes_adapters(experts):
        return type(wrapper).forward(wrapper, *args, **kwargs)
    hook = "lora" if isinstance(experts, Experts) else "mhc_lora"
    outer = getattr(experts, hook, None)
    adapters = [None, None] if outer is None else list(outer())
    matmul = MATMULS[wrapper.parameter_name]
    adapters[matmul] = _joined([adapters[matmul], *(_factors(wrapper, name) for name in active)])
    setattr(experts, hook, lambda: adapters)
    try:
        return wrapper.base_layer(*args, **kwargs)
    finally:
        setattr(experts, hook, outer)


def _takes_adapters(experts: Any) -> bool:
    """A model may have been put back on other kernels, which would leave the adapters out."""
    if implementations.is_stock(experts):
        return private.experts_implementation(experts) in implementations.NAMES.values()
    return isinstance(experts, Experts) or (experts.fused and experts.config.use_mhc_kernels is not False)


def _factors(wrapper: Any, name: str) -> ops.LoRA:
    left, right, scale = wrapper.get_delta_factors(name)  # Their product has the layout of the stored weight.
    transposed = getattr(wrapper.get_base_layer(), "is_transposed", False)
    return ops.LoRA(left.mT, right.mT, scale) if transposed else ops.LoRA(right, left, scale)


def _joined(adapters: list[ops.LoRA | None]) -> ops.LoRA:
    """The sum of adapters is one adapter, whose rank is the sum of theirs."""
    first, *others = given = [adapter for adapter in adapters if adapter is not None]
    if not others:
        return first
    return ops.LoRA(torch.cat([a for a, _, _ in given], 1), torch.cat([scale * b for _, b, scale in given], 2))
