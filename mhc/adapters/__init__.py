"""One adapter for each kind of model: the reference Transformer, a user's module, and a pretrained one.

The trainer, the loaders and the exports ask a model's adapter, and never which kind of model it is.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from mhc.adapters.base import Adapter, search_working_directory, stored_kind
from mhc.adapters.custom import CustomAdapter
from mhc.adapters.objective import Objective
from mhc.adapters.pretrained import PretrainedAdapter
from mhc.adapters.reference import ReferenceAdapter
from mhc.config.schema import LoraConfig, model_schema
from mhc.errors import UsageError
from mhc.models import Transformer
from mhc.nn.parts import TARGET

__all__ = [
    "Adapter",
    "Objective",
    "PretrainedAdapter",
    "adapter_class",
    "describe",
    "from_model",
    "from_model_config",
    "search_working_directory",
]

_ADAPTERS: dict[str, type[Adapter]] = {
    adapter.kind: adapter for adapter in (ReferenceAdapter, CustomAdapter, PretrainedAdapter)
}


def adapter_class(keys: Mapping[str, Any]) -> type[Adapter]:
    """The kind of model that the trainer's `model.*` keys describe."""
    return next(adapter for adapter in _ADAPTERS.values() if adapter.schema is model_schema(keys))


def describe(
    keys: Mapping[str, Any],
    vocab_size: int | None = None,
    stored: Mapping[str, Any] | None = None,
    lora: LoraConfig | None = None,
) -> Adapter:
    """The adapter for the trainer's `model.*` keys, once they have passed its checks. This allocates no weight.

    vocab_size: the corpus's. It may be left out for a first check, before the corpus is read.
    stored: the `model_config` that a checkpoint or an export has for the model that `keys` name. A pretrained model
        is then rebuilt from it, and its source may have changed or be gone.
    lora: the adapters that the run will train.
    """
    adapter = adapter_class(keys).describe(keys, vocab_size, stored)
    adapter.lora = lora or LoraConfig()
    return adapter


def from_model_config(model_config: Mapping[str, Any]) -> Adapter:
    """The adapter for the `model_config` of a checkpoint or an export."""
    return _ADAPTERS[stored_kind(model_config)](model_config)


def from_model(model: nn.Module, model_config: Mapping[str, Any] | None = None) -> Adapter:
    """The adapter for a live model. Only a `Transformer` can do without `model_config`."""
    if isinstance(model, Transformer) and TARGET not in (model_config or ()):
        return ReferenceAdapter(model.config)
    if model_config is None:
        raise UsageError(
            f"a {type(model).__name__} does not say how to build it again: "
            'give model_config={"_target_": "package.Name", **its keywords}'
        )
    return from_model_config(model_config)
