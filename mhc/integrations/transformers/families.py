"""The families whose layers we change, and the record of such a change in a model's config."""

import copy
from typing import Any, NamedTuple

from torch import nn

from mhc.errors import UsageError
from mhc.integrations.transformers import layers, private, versions

# Stock transformers only warns about weights that it has no place for, and goes on with another model. So the
# config names an activation that exists only once we are imported, and whose name is the error message.
NEEDS_MHC = ", in a model with mhc's layers: install mhc, and import mhc.integrations.transformers before loading it"
# PEFT records a model's `name_or_path` as the base of its adapter, and `AutoPeftModel` would open that unchanged
# model and drop what the adapter holds for our layers. With this suffix it fails, and shows the name.
NOT_THE_BASE = ", with mhc's layers: add them to it again, then call PeftModel.from_pretrained"


class Structure(NamedTuple):
    """Where a family keeps its layers and final norm, what a layer calls its parts, and the config its activation."""

    layers: str
    final_norm: str
    norms: tuple[str, str]
    attention: str
    activation: str = "hidden_act"


LLAMA = Structure("layers", "norm", ("input_layernorm", "post_attention_layernorm"), "self_attn")
STRUCTURES = {
    "gpt2": Structure("h", "ln_f", ("ln_1", "ln_2"), "attn", "activation_function"),
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"), LLAMA),
}


def structure_of(model: Any, change: str = "add hyper-connections to") -> Structure:
    family = model.config.model_type
    if family == "deepseek_v4":
        raise UsageError(f"{type(model).__name__} ({family}) has its own connections and experts: see patch_model")
    if family not in STRUCTURES:
        raise UsageError(
            f"cannot {change} {type(model).__name__} ({family}): the model types covered are {', '.join(STRUCTURES)}"
        )
    if getattr(model.config, "add_cross_attention", False):
        raise UsageError(f"cannot {change} a {type(model).__name__} with cross-attention")
    return STRUCTURES[family]


def stack_of(base: Any) -> nn.ModuleList:
    """The decoder layers of a headless model."""
    structure = structure_of(base)
    if missing := [name for name in (structure.layers, structure.final_norm) if not hasattr(base, name)]:
        raise versions.moved(f"{type(base).__name__} has no {' or '.join(missing)}")
    return getattr(base, structure.layers)


def check_changeable(model: Any, change: str) -> None:
    """Refuse a model whose layers cannot be changed, or whose change could not be saved."""
    inner = layers.unwrapped(model)
    structure_of(inner, change)
    if inner.base_model is inner:
        raise UsageError(f"a {type(inner).__name__} has no head: give the whole model, whose config is what is saved")
    if getattr(inner, "peft_config", None):
        raise UsageError(
            f"cannot {change} a model under PEFT, whose adapter would be saved without the new layers: "
            "do it before get_peft_model, or after merge_and_unload"
        )
    if any(map(private.offloaded, stack_of(inner.base_model))):
        raise UsageError("this model's layers are offloaded: change it in memory, save it, and load that offloaded")


def record(model: Any, **entries: Any) -> None:
    """Add entries to a model's own copy of its config. Others may share the old one, and must stay as they are."""
    shared = model.config
    if model.name_or_path:
        model.name_or_path = model.name_or_path.removesuffix(NOT_THE_BASE) + NOT_THE_BASE
    own = copy.deepcopy(shared)
    own.update(entries)
    mark(own)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own


def mark(config: Any) -> None:
    """Make this config fail to build a model wherever we are not imported."""
    setattr(config, STRUCTURES[config.model_type].activation, activation_of(config) + NEEDS_MHC)


def activation_of(config: Any) -> str:
    return getattr(config, STRUCTURES[config.model_type].activation).removesuffix(NEEDS_MHC)


def register_activations() -> None:
    for name, activation in versions.find("activations", "ACT2CLS").items():
        versions.find("activations", "ACT2FN")[name + NEEDS_MHC] = activation
