"""Rebuilding the connections of a saved model, so that the usual `from_pretrained` loads their weights.

transformers has no hook for adding modules before it loads, so two methods of `PreTrainedModel` are wrapped.
Both do nothing new unless the config has `hyper_connections`.
"""

import functools
from typing import Any

import torch
from torch import nn

from mhc.errors import UsageError
from mhc.integrations.transformers import retrofit, versions
from mhc.nn import HyperConnection


def register() -> None:
    model_class = versions.find("modeling_utils", "PreTrainedModel")
    own_post_init, own_init_weights = model_class.post_init, model_class._init_weights

    @functools.wraps(own_post_init)
    def post_init(model: Any) -> None:
        if _settings(model) is not None and model.base_model is model:
            _rebuild(model)
        own_post_init(model)

    @functools.wraps(own_init_weights)
    def init_weights(model: Any, module: nn.Module) -> None:
        if isinstance(module, HyperConnection) and _settings(model) is not None:
            _start_missing(module, _settings(model))
        own_init_weights(model, module)

    model_class.post_init, model_class._init_weights = post_init, init_weights


def _settings(model: Any) -> Any:
    """Another family's config may use the same word for something of its own."""
    return getattr(model.config, retrofit.SETTINGS, None) if model.config.model_type in retrofit.STRUCTURES else None


def _rebuild(base: Any) -> None:
    settings = _settings(base)
    if not isinstance(settings, dict) or "streams" not in settings or settings.keys() - set(retrofit.KEYWORDS):
        raise UsageError(
            f"the config's {retrofit.SETTINGS} is {settings!r}, but this version of mhc knows a dict of "
            f"{', '.join(retrofit.KEYWORDS)}: mend config.json, or upgrade mhc"
        )
    if not any(isinstance(module, HyperConnection) for module in base.modules()):
        retrofit.connect(base, settings)
        base._keep_in_fp32_modules_strict = {*(base._keep_in_fp32_modules_strict or ()), *retrofit.CONNECTIONS}


def _start_missing(connection: HyperConnection, settings: dict[str, Any]) -> None:
    """Give the usual start to what the checkpoint lacks: transformers' `copy_` skips tensors that it has loaded."""
    with torch.device("cpu"):
        start = HyperConnection(connection.dim, layer_index=connection.layer_index, **settings)
    for name, value in start.named_parameters():
        versions.find("initialization", "copy_")(getattr(connection, name), value)
