"""Giving a pretrained causal LM hyper-connections, with no copy of its code.

A pre-norm layer uses its residual in two ways: it passes it to a norm, and it adds a branch's output to it.
So we run the layer's own forward on a stand-in, for which the first is a connection's read and the second its write.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc.backends.interface import HALF
from mhc.errors import UsageError
from mhc.integrations.transformers import layers, versions
from mhc.nn import HyperConnection, ReduceStreams, expand_streams

CONNECTIONS = ("attn_hc", "ffn_hc")
SETTINGS = "hyper_connections"  # The config's entry: a dict of these keywords of `HyperConnection`.
KEYWORDS = ("streams", "kind", "sinkhorn_iters")


class Structure(NamedTuple):
    """Where a family keeps its layers and final norm, and what a layer calls its parts."""

    layers: str
    final_norm: str
    norms: tuple[str, str]
    attention: str


LLAMA = Structure("layers", "norm", ("input_layernorm", "post_attention_layernorm"), "self_attn")
STRUCTURES = {
    "gpt2": Structure("h", "ln_f", ("ln_1", "ln_2"), "attn"),
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"), LLAMA),
}


def add_hyper_connections(model: Any, streams: int = 4, kind: str = "mhc", *, sinkhorn_iters: int = 20) -> Any:
    """Put a hyper-connection round each attention and MLP of a causal LM, in place, and return the model.

    It computes what it did before, until it is trained. Each layer gains `attn_hc` and `ffn_hc`, and the config
    gains `hyper_connections`. A model that is refused is left as it was.
    """
    inner = layers.unwrapped(model)
    structure = structure_of(inner)
    if inner.base_model is inner:
        raise UsageError(f"a {type(inner).__name__} has no head: give the whole model, whose config is what is saved")
    if any(isinstance(module, HyperConnection) for module in inner.modules()):
        raise UsageError(f"this {type(inner).__name__} already has hyper-connections")
    for layer in getattr(inner.base_model, structure.layers, ()):
        if hasattr(layer, "_hf_hook") and any(parameter.is_meta for parameter in layer.parameters()):
            raise UsageError("this model's layers are offloaded: add the connections, save it, and load that offloaded")
    settings = {"streams": streams, "kind": kind, "sinkhorn_iters": sinkhorn_iters}
    for connection in connect(inner.base_model, settings):
        vars(connection)["_is_hf_initialized"] = True  # Or a later `init_weights` would undo its training.

    # Other models may share this config, or be built from it later, and must stay plain.
    shared, own = inner.config, copy.deepcopy(inner.config)
    setattr(own, SETTINGS, settings)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own
    if getattr(model, "peft_config", None):
        warnings.warn(
            "PEFT saves only its adapter, which these connections are no part of: to save them with it, add them "
            f"first and give its config modules_to_save={list(CONNECTIONS)}",
            stacklevel=2,
        )
    return model


def structure_of(model: Any) -> Structure:
    family = model.config.model_type
    if family == "deepseek_v4":
        raise UsageError(f"{type(model).__name__} ({family}) has its own connections: see fuse_hyper_connections")
    if family not in STRUCTURES:
        raise UsageError(
            f"cannot add hyper-connections to {type(model).__name__} ({family}): "
            f"the model types covered are {', '.join(STRUCTURES)}"
        )
    if getattr(model.config, "add_cross_attention", False):
        raise UsageError(f"cannot add hyper-connections to a {type(model).__name__} with cross-attention")
    return STRUCTURES[family]


def connect(base: Any, settings: dict[str, Any]) -> list[HyperConnection]:
    """Give a headless model its connections, and return them. All that can fail comes before the first change."""
    structure, dim = structure_of(base), base.config.hidden_size
    if missing := [name for name in (structure.layers, structure.final_norm) if not hasattr(base, name)]:
        raise versions.moved(f"{type(base).__name__} has no {' or '.join(missing)}")
    stack = getattr(base, structure.layers)
    connections: list[HyperConnection] = []
    for layer in stack:
        layers.check_replaceable(layer)
        parts = {*structure.norms, structure.attention, "mlp"}
        if (children := {name for name, _ in layer.named_children()}) != parts:
            raise versions.moved(f"{type(layer).__name__} has the parts {sorted(children)}, not {sorted(parts)}")
        weight = next(getattr(layer, structure.norms[0]).parameters())
        for _ in CONNECTIONS:
            with torch.device(weight.device):
                connection = HyperConnection(dim, layer_index=len(connections), **settings)
            connections.append(connection.to(weight.dtype).train(layer.training))
    for layer in {type(layer): layer for layer in stack}.values():
        _rehearse(layer, structure)

    for index, layer in enumerate(stack):
        _attach(layer, structure, connections[2 * index : 2 * index + 2])
        layers.replace_forward(layer, _forward)
    getattr(base, structure.final_norm).register_forward_pre_hook(_Reduce(dim, settings["streams"]), prepend=True)
    return connections


class _Residual:
    """Streams [batch, length, n, dim] that pass for a layer's residual, with the connections still to come."""

    def __init__(self, streams: Tensor, connections: Sequence[Any]) -> None:
        self.streams, self.connections = streams, connections

    def read(self) -> Tensor:
        branch_input, self.state = self.connections[0].read(self.streams)
        if self.streams.dtype in HALF:
            self.state = self.state._replace(res=_on_grid(self.state.res))
        return branch_input

    def __add__(self, branch_output: Tensor) -> "_Residual":
        return _Residual(self.connections[0].write(self.state, branch_output), self.connections[1:])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`y + residual` arrives here, and under torch.compile so does `residual + y`."""
        if function not in (Tensor.add, Tensor.__add__, Tensor.__radd__) or kwargs:
            return NotImplemented
        residual, branch_output = args if isinstance(args[0], _Residual) else reversed(args)
        return residual.__add__(branch_output)


def _on_grid(res: Tensor) -> Tensor:
    """Round res [..., n, n], and its column sums, to multiples of 2^-13. Its gradient does not pass this way.

    In 16 bits, `x + y` often falls on a tie. Columns that sum to 1 - eps would break every tie towards zero and
    move a pretrained model's loss by 0.01. On this grid, equal streams mix to exactly themselves in fp32.
    """
    steps = res.detach() * 2**13
    rounded = steps.round()
    return (rounded + torch.diag_embed(steps.sum(-2).round() - rounded.sum(-2))) / 2**13


def _forward(layer: Any, own_forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if hidden_states.ndim == 3:  # The embeddings, so this is the first layer.
        hidden_states = expand_streams(hidden_states, layer.attn_hc.streams)
    return own_forward(_Residual(hidden_states, (layer.attn_hc, layer.ffn_hc)), *args, **kwargs).streams


def _read(norm: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].read(), *args[1:]) if args and isinstance(args[0], _Residual) else args


class _Reduce:
    """The final norm's hook: it is given the mean of the streams."""

    def __init__(self, dim: int, streams: int) -> None:
        self.mean = ReduceStreams(dim, streams)

    def __call__(self, norm: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.mean(args[0]), *args[1:]) if args and args[0].ndim == 4 else args


def _attach(layer: nn.Module, structure: Structure, connections: Sequence[nn.Module]) -> None:
    for name, norm, connection in zip(CONNECTIONS, structure.norms, connections, strict=True):
        layer.add_module(name, connection)
        getattr(layer, norm).register_forward_pre_hook(_read, prepend=True)


def _rehearse(layer: nn.Module, structure: Structure) -> None:
    """Check, with stubs for its parts, that the layer's forward is two pre-norm residual steps and no more."""

    def run() -> tuple[Tensor, Tensor]:
        first, second, attention, mlp = layers.Stub(1), layers.Stub(2), layers.Stub(3, pair=True), layers.Stub(4)
        parts = dict(zip((*structure.norms, structure.attention, "mlp"), (first, second, attention, mlp), strict=True))
        twin = layers.double(layer, parts)
        _attach(twin, structure, [_Sum(), _Sum()])
        x = torch.linspace(-1, 1, 6, dtype=torch.float32).view(1, 1, 2, 3)
        got = _forward(twin, type(layer).forward.__get__(twin), x, position_embeddings=None)
        x = x + attention(first(x))[0]
        return got, x + mlp(second(x))

    layers.rehearse(layer, "x + attention(norm(x)), then x + mlp(norm(x))", run)


class _Sum(nn.Module):
    """A plain residual with a connection's two halves."""

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x

    def write(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y
