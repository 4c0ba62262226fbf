"""A model's architecture as plain data: a checkpoint's `model_config`. It has one of three forms.

- reference: the keywords of `Transformer`.
- custom: `{"_target_": "package.Name", **keywords}`.
- pretrained: `{"pretrained": a transformers config as a dict, "upcycle": keywords | None, "connections": the same}`.
"""

import functools
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from mhc.errors import UsageError, require
from mhc.models import Transformer
from mhc.nn.parts import TARGET, targets

PRETRAINED = "pretrained"
# With these, a transformers config can name a kernel to download and run.
_NAMES_CODE = ("attn_implementation", "experts_implementation", "quantization_config", "auto_map")


def kind_of(config: Mapping[str, Any]) -> str:
    """Which form `config` has: reference, custom or pretrained."""
    return "custom" if TARGET in config else PRETRAINED if PRETRAINED in config else "reference"


def check_trust(config: Mapping[str, Any], source: object, trust_code: bool) -> None:
    if not trust_code and (named := sorted(set(targets(config)))):
        raise UsageError(
            f"{source} needs {', '.join(named)}, and importing that runs its code: "
            "if you trust the file, pass trust_code=True (--trust-code)"
        )


def search_working_directory() -> None:
    """Let a `_target_` name a module in the working directory, which a console script does not search."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def locate(target: Any) -> Callable[..., Any]:
    """Import the class or function that a `_target_` names."""
    try:
        found = pkgutil.resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"cannot import _target_={target} ({error}): give package.module.Name, "
            "installed, on PYTHONPATH or in the working directory"
        ) from error
    if not callable(found):
        raise UsageError(f"_target_={target} is a {type(found).__name__}: name a class or a function")
    return found


def instantiate(config: Any) -> Any:
    """Call each `_target_` with the keywords beside it, inner ones first. `_partial_: true` only binds them."""
    if isinstance(config, list):
        return [instantiate(value) for value in config]
    if not isinstance(config, Mapping):
        return config
    keywords = {name: instantiate(value) for name, value in config.items()}
    if TARGET not in keywords:
        return keywords
    factory, partial = locate(keywords.pop(TARGET)), keywords.pop("_partial_", False)
    call = functools.partial(factory, *keywords.pop("_args_", ()), **keywords)
    return call if partial else call()


def construct(config: Mapping[str, Any]) -> nn.Module:
    """The model, with random weights. This imports the code that `config` names: see `check_trust`."""
    kind = kind_of(config)
    if kind == "reference":
        return Transformer(**config)
    if kind == PRETRAINED:
        transformers = require("transformers", "transformers")
        import mhc.integrations.transformers  # noqa: F401 (the config may have connections or upcycled layers)

        base = transformers.AutoConfig.for_model(**_without_code(config[PRETRAINED]))
        model = transformers.AutoModelForCausalLM.from_config(base, dtype=torch.float32, trust_remote_code=False)
        return retrofit(model, config)
    model = instantiate(config)
    if not isinstance(model, nn.Module):
        raise UsageError(f"_target_={config[TARGET]} gave a {type(model).__name__}: it must give a torch.nn.Module")
    return model


def retrofit(model: Any, config: Mapping[str, Any]) -> nn.Module:
    """Give a transformers model the experts and the connections that `config` asks for."""
    if config["upcycle"] or config["connections"]:
        from mhc.integrations import transformers as ours

        if config["upcycle"]:
            model = ours.upcycle_model(model, **config["upcycle"])
        if config["connections"]:
            model = ours.add_hyper_connections(model, **config["connections"])
    return model


def _without_code(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return config
    kept = (key for key in config if not any(name in str(key) for name in _NAMES_CODE))
    return {key: _without_code(config[key]) for key in kept}
