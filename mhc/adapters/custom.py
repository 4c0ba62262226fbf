"""A user's module. Its `model_config` is `{"_target_": "package.Name", **keywords}`."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

from mhc.adapters.base import Adapter
from mhc.adapters.objective import Objective
from mhc.adapters.pretrained import StockObjective, is_stock, stock_float32_tensors
from mhc.adapters.reference import ReferenceObjective
from mhc.config.schema import CustomConfig
from mhc.errors import UsageError
from mhc.models import Transformer
from mhc.nn.parts import TARGET, instantiate, locate


class CustomAdapter(Adapter):
    """The target may give one of transformers' models, or a `Transformer`, which is then trained as such."""

    kind = "custom"
    schema = CustomConfig
    name_key = TARGET

    @classmethod
    def describe(cls, keys: Mapping[str, Any], vocab_size: int | None, stored: Mapping[str, Any] | None) -> Self:
        model_config, signature = dict(keys), inspect.signature(locate(keys[TARGET]))
        if "vocab_size" in signature.parameters:
            model_config["vocab_size"] = vocab_size
        keywords = {name: value for name, value in model_config.items() if name not in (TARGET, "_args_")}
        try:
            signature.bind(*keys.get("_args_", ()), **keywords)
        except TypeError as error:
            raise UsageError(
                f"the model.* settings do not fit {keys[TARGET]}({', '.join(signature.parameters)}): {error}. "
                "Give each keyword as +model.NAME=VALUE"
            ) from error
        return cls(model_config)

    def construct(self) -> nn.Module:
        if not isinstance(model := instantiate(self.keywords), nn.Module):
            raise UsageError(
                f"_target_={self.model_config[TARGET]} gave a {type(model).__name__}: it must give a torch.nn.Module"
            )
        return model

    def build_meta(self) -> nn.Module | None:
        try:
            return super().build_meta()
        except (RuntimeError, UsageError):  # If the config is at fault, building it for real will say so.
            return None

    def objective(self, model: nn.Module) -> Objective:
        if is_stock(model):
            return StockObjective(model)
        ours = getattr(type(model), "loss", None) is Transformer.loss
        return ReferenceObjective(model) if ours else Objective(model)

    def activations_per_token(self, checkpoint_blocks: bool) -> int:
        """The logits and their softmax, unless the model may have a `loss` that does without them."""
        target = locate(self.model_config[TARGET])
        return 2 * (self.vocab_size or 0) if isinstance(target, type) and not hasattr(target, "loss") else 0

    def float32_tensors(self, model: nn.Module, dtype: torch.dtype = torch.bfloat16) -> set[str]:
        """Rotary frequencies are known by their usual names, such as `inv_freq` and `freqs`."""
        kept = super().float32_tensors(model, dtype)
        kept |= {name for name, _ in model.named_buffers(remove_duplicate=False) if "freq" in name.rpartition(".")[2]}
        return kept | stock_float32_tensors(model, dtype) if is_stock(model) else kept
