"""Giving a pretrained causal LM hyper-connections, with no copy of its code.

A pre-norm layer uses its residual in two ways: it passes it to a norm, and it adds a branch's output to it.
So we run the layer's own forward on a proxy, for which the first is a connection's read and the second its write.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc.backends.interface import HALF
from mhc.errors import UsageError
from mhc.integrations.transformers import families, layers, private, versions
from mhc.integrations.transformers.families import Structure
from mhc.nn import HyperConnection, MoE, ReduceStreams, expand_streams

CONNECTIONS = ("attn_hc", "ffn_hc")
CONFIG_KEY = "hyper_connections"  # The config's entry: a dict of these keywords of `HyperConnection`.
KEYWORDS = ("streams", "kind", "sinkhorn_iters")


def add_hyper_connections(model: Any, streams: int = 4, kind: str = "mhc", *, sinkhorn_iters: int = 20) -> Any:
    """Put a hyper-connection around each attention and MLP of a causal LM, in place, and return the model.

    It computes what it did before, until it is trained. Each layer gains `attn_hc` and `ffn_hc`, and the config
    gains `hyper_connections`. A model that is refused is left as it was.

    The embeddings are copied into the streams, and the final norm gets their mean. With `output_hidden_states`, the
    entries between the first and the last are streams, [batch, length, streams, dim]. The streams have the model's
    dtype. In 16 bits their mixing matrix is rounded to multiples of 2^-13, so that the loss starts as it was.
    """
    families.check_changeable(model, "add hyper-connections to")
    if any(isinstance(module, HyperConnection) for module in model.modules()):
        raise UsageError(f"this {type(model).__name__} already has hyper-connections")
    entry = {"streams": streams, "kind": kind, "sinkhorn_iters": sinkhorn_iters}
    for connection in connect(model.base_model, entry):
        private.mark_initialised(connection)
    families.record(model, **{CONFIG_KEY: entry})
    return model


def connect(base: Any, entry: dict[str, Any]) -> list[HyperConnection]:
    """Give a headless model its connections, and return them. All that can fail comes before the first change."""
    structure, stack, dim = families.structure_of(base), families.stack_of(base), base.config.hidden_size
    connections: list[HyperConnection] = []
    for layer in stack:
        layers.check_replaceable(layer)
        parts = {*structure.norms, structure.attention, "mlp"}
        if (children := {name for name, _ in layer.named_children()}) != parts:
            raise versions.moved(f"{type(layer).__name__} has the parts {sorted(children)}, not {sorted(parts)}")
        weight = next(getattr(layer, structure.norms[0]).parameters())
        for _ in CONNECTIONS:
            with torch.device(weight.device):
                connection = HyperConnection(dim, layer_index=len(connections), **entry)
            connections.append(connection.to(weight.dtype).train(layer.training))
    for layer in {type(layer): layer for layer in stack}.values():
        _check_forward(layer, structure)

    for index, layer in enumerate(stack):
        _attach(layer, structure, connections[2 * index : 2 * index + 2])
        take_over(layer)
    getattr(base, structure.final_norm).register_forward_pre_hook(_Reduce(dim, entry["streams"]), prepend=True)
    return connections


class _Residual:
    """Streams [batch, length, n, dim] that pass for a layer's residual, with the connections still to come."""

    def __init__(self, streams: Tensor, connections: Sequence[Any]) -> None:
        self.streams, self.connections = streams, connections

    def read(self) -> Tensor:
        branch_input, self.state = self.connections[0].linked_read(self.streams)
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


def take_over(layer: nn.Module) -> None:
    """Run the layer through `_forward`, which serves connections and upcycled MLPs alike."""
    if not layers.replaced(layer):
        layers.replace_forward(layer, _forward)


class _WithMask:
    """Passes for a layer whose MLP is given a padding mask. The layer is not changed, so calls may overlap."""

    forward = None  # transformers checkpoints only the forward of the class that it is called on.

    def __init__(self, layer: Any, mask: Tensor) -> None:
        self.layer, self.mlp = layer, functools.partial(layer.mlp, mask=mask)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


def _forward(layer: Any, own_forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    mask = kwargs.pop("router_mask", None)
    if mask is not None and any(isinstance(module, MoE) for module in layer.mlp.modules()):  # PEFT may have wrapped it.
        mask = mask[:, -hidden_states.shape[1] :].to(hidden_states.device)
        own_forward = functools.partial(layers.stock_forward(layer), _WithMask(layer, mask))
    if not hasattr(layer, "attn_hc"):
        return own_forward(hidden_states, *args, **kwargs)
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


def _check_forward(layer: nn.Module, structure: Structure) -> None:
    """Check, with stubs for its parts, that the layer's forward is two pre-norm residual steps and no more."""

    def run() -> tuple[Tensor, Tensor]:
        first, second, attention, mlp = layers.Stub(1), layers.Stub(2), layers.Stub(3, extras=1), layers.Stub(4)
        parts = dict(zip((*structure.norms, structure.attention, "mlp"), (first, second, attention, mlp), strict=True))
        clone = layers.with_children(layer, parts)
        _attach(clone, structure, [_Sum(), _Sum()])
        x = torch.linspace(-1, 1, 6, dtype=torch.float32).view(1, 1, 2, 3)
        got = _forward(clone, layers.stock_forward(layer).__get__(clone), x, position_embeddings=None)
        x = x + attention(first(x))[0]
        return got, x + mlp(second(x))

    layers.dry_run(layer, "x + attention(norm(x)), then x + mlp(norm(x))", run)


class _Sum(nn.Module):
    """A plain residual with a connection's two halves."""

    def linked_read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x

    def write(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y
