"""Running a DeepSeek-V4 model's own connections on our fused ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mhc.backends import use_backend
from mhc.errors import UsageError
from mhc.integrations.transformers import layers, private, versions
from mhc.integrations.transformers.retrofit import CONNECTIONS
from mhc.nn import HyperConnection

THEIR_NAMES = {"weight": "fn", "bias": "base"}
PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


def fuse_hyper_connections(model: Any) -> Any:
    """Swap a DeepSeek-V4 model's connections for ours, in place, and return the model.

    The parameters are the same objects under the same keys, so optimisers and checkpoints are unaffected.
    A model that is refused is left as it was, and a second call does nothing.
    """
    inner = layers.unwrapped(model)
    if inner.config.model_type != "deepseek_v4":
        raise UsageError(
            f"{type(inner).__name__} ({inner.config.model_type}) is no DeepSeek-V4 model; "
            "add_hyper_connections gives connections to a model that has none"
        )
    layer_class = versions.find("models.deepseek_v4.modeling_deepseek_v4", "DeepseekV4DecoderLayer")
    their_class = versions.find("models.deepseek_v4.modeling_deepseek_v4", "DeepseekV4HyperConnection")
    swaps: list[tuple[nn.Module, str, HyperConnection]] = []
    for index, layer in enumerate(module for module in inner.modules() if isinstance(module, layer_class)):
        if (children := {name for name, _ in layer.named_children()}) != {*PARTS, *CONNECTIONS}:
            raise versions.moved(f"{type(layer).__name__} has the parts {sorted(children)}")
        if isinstance(layer.attn_hc, _V4Connection):
            continue
        layers.check_replaceable(layer)
        for offset, name in enumerate(CONNECTIONS):
            theirs = getattr(layer, name)
            if not isinstance(theirs, their_class):
                raise UsageError(f"{name} is wrapped in a {type(theirs).__name__}: fuse the model before wrapping it")
            if private.offloaded(theirs):
                raise UsageError("this model's connections are offloaded: load it with them in memory")
            if not swaps:
                _check_forward(layer, their_class, inner.config)
            swaps.append((layer, name, _V4Connection(theirs, inner.config, 2 * index + offset)))

    for layer, name, connection in swaps:
        layer.add_module(name, connection)
    for layer in {layer for layer, _, _ in swaps}:
        layers.replace_forward(layer, _forward)
    return model


class _V4Connection(HyperConnection):
    """A connection that holds V4's parameters under V4's names, and answers to ours too."""

    def __init__(self, theirs: Any, config: Any, layer_index: int) -> None:
        with torch.device("meta"):
            super().__init__(
                config.hidden_size,
                streams=config.hc_mult,
                layer_index=layer_index,
                sinkhorn_iters=theirs.hc_sinkhorn_iters,
                eps=theirs.hc_eps,
                norm_eps=config.rms_norm_eps,
            )
        del self.weight, self.bias, self.scale
        self.fn, self.base, self.scale = theirs.fn, theirs.base, theirs.scale
        self.train(theirs.training)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in THEIR_NAMES:
                raise
            return super().__getattr__(THEIR_NAMES[name])


def _forward(
    layer: Any, own_forward: Callable[..., Any], hidden_states: Tensor, input_ids: Tensor | None = None, **kwargs: Any
) -> Tensor:
    """V4's own forward spells the write out in tensor operations, so it has to be replaced, not steered."""
    h, state = layer.attn_hc.linked_read(hidden_states)
    streams = layer.attn_hc.write(state, layer.self_attn(layer.input_layernorm(h), **kwargs)[0])
    h, state = layer.ffn_hc.linked_read(streams)
    return layer.ffn_hc.write(state, layer.mlp(layer.post_attention_layernorm(h), input_ids=input_ids))


def _check_forward(layer: nn.Module, their_class: Any, config: Any) -> None:
    """Check, with stubs for the branches and random connections, that the layer's forward and ours agree."""

    def run() -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(0)
        stubs = {name: layers.Stub(1 + index / 4, pair=name == "self_attn") for index, name in enumerate(PARTS)}
        theirs = {name: their_class(config).float() for name in CONNECTIONS}
        for parameter in nn.ModuleDict(theirs).parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
        ours = {name: _V4Connection(connection, config, 0) for name, connection in theirs.items()}
        x = torch.randn(1, 2, config.hc_mult, config.hidden_size, generator=generator, dtype=torch.float32)
        own_forward = type(layer).forward.__get__(layers.with_children(layer, stubs | theirs))
        with use_backend("portable"):  # A model on a GPU should not wait for the CPU's kernels to be built.
            return _forward(layers.with_children(layer, stubs | ours), own_forward, x), own_forward(x)

    layers.dry_run(layer, "the connection that we fuse", run)
