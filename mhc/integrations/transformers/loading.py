"""Rebuilding the connections and MoEs of a saved model, so that the usual `from_pretrained` loads their weights.

transformers has no hook for adding modules before it loads, so two methods of `PreTrainedModel` are wrapped.
Both do nothing new unless the config has `hyper_connections` or `upcycled`.
"""

import functools
from typing import Any

import torch
from torch import nn

from mhc.errors import UsageError
from mhc.integrations.mlp_experts import MLPExperts
from mhc.integrations.transformers import families, private, retrofit, upcycled, versions
from mhc.nn import Experts, HyperConnection, MoE, Router, SwiGLU


def register() -> None:
    model_class = versions.find("modeling_utils", "PreTrainedModel")
    own_post_init = model_class.post_init

    @functools.wraps(own_post_init)
    def post_init(model: Any) -> None:
        for key, rebuild in ((retrofit.CONFIG_KEY, _rebuild_connections), (upcycled.CONFIG_KEY, _rebuild_experts)):
            if (entry := _entry(model, key)) is not None and model.base_model is model:
                rebuild(model, entry)
                families.mark(model.config)  # Configs that mhc 0.1 saved have no mark.
        own_post_init(model)

    model_class.post_init = post_init
    private.before_initialising(_start_missing)
    families.register_activations()


def _entry(model: Any, key: str) -> Any:
    """Another family's config may use the same word for something of its own."""
    return getattr(model.config, key, None) if model.config.model_type in families.STRUCTURES else None


def _unknown(key: str, entry: Any, form: str) -> UsageError:
    return UsageError(
        f"the config's {key} is {entry!r}, but this version of mhc knows {form}: fix config.json, or upgrade mhc"
    )


def _rebuild_connections(base: Any, entry: Any) -> None:
    if not isinstance(entry, dict) or "streams" not in entry or entry.keys() - set(retrofit.KEYWORDS):
        raise _unknown(retrofit.CONFIG_KEY, entry, f"a dict of {', '.join(retrofit.KEYWORDS)}")
    if not any(isinstance(module, HyperConnection) for module in base.modules()):
        retrofit.connect(base, entry)
        private.keep_in_fp32(base, retrofit.CONNECTIONS)


def _rebuild_experts(base: Any, calls: Any) -> None:
    known = isinstance(calls, list) and all(isinstance(c, dict) and c.keys() == set(upcycled.KEYWORDS) for c in calls)
    if not known:
        raise _unknown(upcycled.CONFIG_KEY, calls, f"a list of dicts of {', '.join(upcycled.KEYWORDS)}")
    if not any(isinstance(module, MoE) for module in base.modules()):
        for entry in calls:
            upcycled.convert(base, entry, weights=False)
        upcycled.drop_replaced_balance_loss(base)
        private.keep_in_fp32(base, ["mlp.router.bias"])


def _start_missing(model: Any, module: nn.Module) -> None:
    """Give a start to what the checkpoint lacks: transformers' initialisers skip the tensors that it has loaded."""
    if isinstance(module, HyperConnection) and (entry := _entry(model, retrofit.CONFIG_KEY)) is not None:
        with torch.device("cpu"):
            start = HyperConnection(module.dim, layer_index=module.layer_index, **entry)
        for name, value in start.named_parameters():
            versions.find("initialization", "copy_")(getattr(module, name), value)
    elif isinstance(module, Router | Experts | MLPExperts | SwiGLU) and _entry(model, upcycled.CONFIG_KEY):
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if name.endswith("bias"):
                versions.find("initialization", "zeros_")(tensor)
            else:
                versions.find("initialization", "normal_")(tensor, std=model.config.initializer_range)
