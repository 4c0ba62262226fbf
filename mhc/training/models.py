"""From the `model.*` settings to a model: the reference Transformer, a user's module or a pretrained one."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mhc.config import Config
from mhc.errors import UsageError, require
from mhc.formats.architecture import PRETRAINED, TARGET, construct, locate, retrofit
from mhc.models import Transformer
from mhc.nn.parts import check_recordable
from mhc.training.layout import model_kind


def describe_model(config: Config, vocab_size: int | None = None) -> dict[str, Any]:
    """The architecture as a checkpoint records it, once the settings have passed its checks. This allocates nothing.

    `vocab_size` is the corpus's; it may be left out for a first check, before the corpus is read.
    """
    settings, kind = dict(config.model), model_kind(config)
    if kind == PRETRAINED:
        return _describe_pretrained(config, vocab_size)
    sized: dict[str, Any] = {"vocab_size": vocab_size} if vocab_size else {}
    if kind == "reference":
        with _in_the_settings(), torch.device("meta"):
            keywords = {name: value for name, value in settings.items() if name != "vocab_size"}
            recorded = dict(Transformer(**keywords, **sized).config)
            check_recordable(recorded)
            return recorded

    signature = inspect.signature(locate(settings[TARGET]))
    if "vocab_size" in signature.parameters:
        settings["vocab_size"] = vocab_size
    keywords = {name: value for name, value in settings.items() if name not in (TARGET, "_args_")}
    try:
        signature.bind(*settings.get("_args_", ()), **keywords)
    except TypeError as error:
        raise UsageError(
            f"the model.* settings do not fit {settings[TARGET]}({', '.join(signature.parameters)}): {error}. "
            "Give each keyword as +model.NAME=VALUE"
        ) from error
    return settings


def build_model(config: Config, model_config: dict[str, Any]) -> nn.Module:
    """The model with its first weights. Built in fp32 on the CPU, they are the same for any devices and precision."""
    torch.manual_seed(config.seed)
    if model_kind(config) != PRETRAINED:
        with _in_the_settings():
            return construct(model_config).train()
    with _from_the_hub(config.model["name"]) as (transformers, name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    return retrofit(model, model_config).train()


def outline(model_config: dict[str, Any]) -> nn.Module | None:
    """The model on the meta device, or None if it is a user's that needs real tensors."""
    try:
        with _in_the_settings(), torch.device("meta"):
            return construct(model_config)
    except (RuntimeError, UsageError):  # If the settings are at fault, building it for real will say so.
        if TARGET in model_config:
            return None
        raise


def _describe_pretrained(config: Config, vocab_size: int | None) -> dict[str, Any]:
    settings, seq_len = config.model, config.data.seq_len
    with _from_the_hub(settings["name"]) as (transformers, name):
        base = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(base) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"model.name={name} is a {base.model_type}, which is no causal language model: name another")
    text = base.get_text_config()
    if vocab_size and vocab_size > text.vocab_size:
        raise UsageError(
            f"data.tokenizer={config['data']['tokenizer']} has {vocab_size:,} ids, and {name} has {text.vocab_size:,}: "
            "use the model's own tokenizer"
        )
    if seq_len > (getattr(text, "max_position_embeddings", None) or seq_len):
        raise UsageError(
            f"data.seq_len={seq_len} is more than the {text.max_position_embeddings:,} positions of {name}: lower it"
        )
    upcycle, connections = settings["upcycle"], settings["connections"]
    return {
        PRETRAINED: {key: value for key, value in base.to_dict().items() if key != "_name_or_path"},
        "upcycle": upcycle if upcycle["num_experts"] else None,
        "connections": connections if connections["kind"] else None,
    }


@contextmanager
def _from_the_hub(name: object) -> Iterator[tuple[Any, str]]:
    transformers = require("transformers", "transformers")
    import mhc.integrations.transformers  # noqa: F401 (without it, a saved model's connections would be left out)

    try:
        yield transformers, os.path.expanduser(str(name))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"cannot load model.name={name} ({reason}): give a hub name or a folder that save_pretrained wrote. "
            "A model that brings its own code needs model=custom"
        ) from error


@contextmanager
def _in_the_settings() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise UsageError(f"in the model.* settings: {error}") from error
