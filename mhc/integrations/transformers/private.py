"""Every private name of transformers and accelerate that we use. None has a public way to the same end.

transformers documents the first three for those who write a model, but not for code that changes a built one.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mhc.integrations.transformers import versions


def check() -> None:
    for name in ("_init_weights", "_keep_in_fp32_modules_strict", "_get_dtype_plan", "_from_config"):
        versions.find("modeling_utils", f"PreTrainedModel.{name}")


def before_initialising(hook: Callable[[Any, nn.Module], None]) -> None:
    """Have `hook(model, module)` called for each module whose missing weights a model is about to initialise."""
    model_class = versions.find("modeling_utils", "PreTrainedModel")
    own = model_class._init_weights

    @functools.wraps(own)
    def init_weights(model: Any, module: nn.Module) -> None:
        hook(model, module)
        own(model, module)

    model_class._init_weights = init_weights


def keep_in_fp32(model: Any, names: Iterable[str]) -> None:
    """Have the tensors with one of these in their keys loaded in fp32, whatever dtype is asked for."""
    model._keep_in_fp32_modules_strict = {*(model._keep_in_fp32_modules_strict or ()), *names}


def fp32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """A tensor with one of these globs in its key is loaded in fp32 when `dtype` is asked for."""
    return list(model._get_dtype_plan(dtype))


def from_config(model_class: Any, config: Any, dtype: torch.dtype) -> nn.Module:
    """The auto classes' `from_config`, for a class that they may not know."""
    return model_class._from_config(config, dtype=dtype)


def mark_initialised(module: nn.Module) -> None:
    """Or a later `init_weights` would undo its training."""
    for part in module.modules():
        vars(part)["_is_hf_initialized"] = True


def experts_implementation(experts: Any) -> str | None:
    return experts.config._experts_implementation


def set_experts_implementation(experts: Any, name: str) -> None:
    """The model's public method looks for experts in the source of its class, and so misses a subclass's."""
    experts.config._experts_implementation = name


def file_if_present(name: str, file: str) -> str | None:
    """The path of a file in a folder, or in a hub's repository, from which it is fetched."""
    return versions.find("utils.hub", "cached_file")(name, file, _raise_exceptions_for_missing_entries=False)


def generation_config_from_model_config(name: str) -> Any:
    """What `from_pretrained` gives a model that has no generation config."""
    config_class = versions.find("generation", "GenerationConfig")
    return config_class.from_pretrained(name, config_file_name="config.json", _from_model_config=True)


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    """What an experts module does between its two matmuls."""
    return experts._apply_gate


def norm_after_experts(experts: Any, rows: Tensor, row_experts: Tensor) -> Tensor:
    if hasattr(experts, "_apply_post_expert_norm"):
        return experts._apply_post_expert_norm(rows, row_experts)
    return experts.post_expert_norm(rows)  # Before there were norms with a weight for each expert.


def offloaded(module: nn.Module) -> bool:
    """Whether accelerate holds the module's weights elsewhere. Without its hook, they are just not loaded yet."""
    return hasattr(module, "_hf_hook") and any(parameter.is_meta for parameter in module.parameters())


def hooked_by_accelerate(layer: nn.Module) -> bool:
    """A `device_map` wraps the bound forward, which would go on running the code of a layer's old class."""
    return getattr(vars(layer).get("_old_forward"), "__func__", None) is type(layer).forward


def rebind_accelerate_hook(layer: nn.Module) -> None:
    vars(layer)["_old_forward"] = type(layer).forward.__get__(layer)
