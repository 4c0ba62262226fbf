"""Keeping a transformers model from loading with random MLPs where `upcycle` had put MoEs.

`upcycle` sees only a block, so it cannot record the change, and `from_pretrained` only warns of weights that it lacks.
So such a model is saved with an activation that does not exist, whose name is the error message.
"""

import functools
import warnings
from typing import Any

from torch import nn

from mhc.errors import require

ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function")
MESSAGE = (
    "this model has MoEs from mhc.integrations.upcycle, which its config does not record, so from_pretrained cannot "
    "load it: upcycle the original model again and call load_state_dict, or use upcycle_model"
)


def guard_saving(moe: nn.Module, block: nn.Module) -> None:
    """Note that `moe` may take the place of `block` in one of transformers' own models."""
    if _from_transformers(block):
        vars(moe)["unrecorded"] = True
        _wrap_save_pretrained()


def _from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


@functools.cache
def _wrap_save_pretrained() -> None:
    model_class = require("transformers", "transformers").PreTrainedModel
    own = model_class.save_pretrained

    @functools.wraps(own)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        # A user's subclass may upcycle as it is built, and then loads whole.
        if not (_from_transformers(model) and any("unrecorded" in vars(module) for module in model.modules())):
            return own(model, *args, **kwargs)
        warnings.warn(MESSAGE, stacklevel=2)
        config = model.config.get_text_config()
        true = {key: value for key in ACTIVATIONS if isinstance(value := getattr(config, key, None), str)}
        config.update({key: f"{value}, but {MESSAGE}" for key, value in true.items()})
        try:
            return own(model, *args, **kwargs)
        finally:
            config.update(true)

    model_class.save_pretrained = save_pretrained
