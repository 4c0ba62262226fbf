"""What a run needs for LoRA besides its adapters: its base model, and what its checkpoints say of both."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from mhc.adapters import Adapter
from mhc.adapters.base import expert_shares
from mhc.adapters.lora import adapted_weight, transposed_weights
from mhc.config import Config
from mhc.formats import lora
from mhc.formats.checkpoint import Checkpoint
from mhc.formats.lora import Base


def find_base(config: Config, resumed: Checkpoint | None) -> Base | None:
    """The frozen model, if this is a LoRA run. A resume keeps its checkpoint's, unless it names another place."""
    if not config.lora.rank:
        return None
    stock = config.init_from is None
    given = config.model["name"] if stock else config.init_from
    if resumed is not None and (saved := resumed.header.get(lora.KEY)) and saved["base"]["given"] == given:
        return Base.recorded(saved["base"], resumed.path)
    return Base.find(str(given), stock)


def check_base(base: Base | None, resumed: Checkpoint) -> None:
    if base is not None and lora.KEY in resumed.header:
        base.check(resumed.header[lora.KEY]["base"], resumed.path)


def header_entry(config: Config, model: nn.Module, base: Base | None) -> dict[str, Any]:
    if base is None:
        return {}
    shape = {"rank": config.lora.rank, "scale": config.lora.scale, "transposed": transposed_weights(model)}
    return {lora.KEY: shape | {"base": base.record()}}


def lora_sizes(adapter: Adapter, model: nn.Module, seq_len: int) -> dict[str, float]:
    """A frozen matrix takes no gradient, which is 2 of the 6 FLOPs that each of its active weights would cost."""
    shares, layers = expert_shares(model), (layer for layer in model.modules() if not isinstance(layer, nn.Embedding))
    used = {adapter.head(model), *(weight for layer in layers for weight in layer.parameters(recurse=False))}
    frozen = [weight for weight in used if weight is not None and weight.ndim >= 2 and not weight.requires_grad]
    saved = 2 * sum(weight.numel() * shares.get(weight, 1) for weight in frozen)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return {"trained_parameters": trained, "flops_per_token": adapter.flops_per_token(model, seq_len) - saved}


def only_adapters(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensor for name, tensor in tensors.items() if adapted_weight(name)}
