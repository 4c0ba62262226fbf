"""Running the hyper-connections of DeepSeek-V4, GLM-5 and Hunyuan 4 on our fused ops.

Their layers call a connection for its coefficients, and spell the write out in tensor operations:

    post, res, h = connection(streams)
    streams = post[..., None] * branch(h)[..., None, :] + res.mT @ streams

Our connection returns a proxy for `post` and `res`, which turns that line into one fused write. So a layer keeps its
own forward, and a dry run checks that the result is the same.
"""

from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from mhc.backends import use_backend
from mhc.errors import UsageError
from mhc.integrations.transformers import layers, private, versions
from mhc.integrations.transformers.retrofit import CONNECTIONS
from mhc.nn import HyperConnection
from mhc.ops.streams.read_write import ReadState

KINDS = {
    "DeepseekV4HyperConnection": "mhc",
    "Glm5NextTextHyperConnection": "mhc",
    "HYV4HyperConnection": "identity",
    "HYV4VLHyperConnection": "identity",
}
THEIR_NAMES = {"weight": "fn", "bias": "base"}
PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


def fuse_hyper_connections(model: Any) -> Any:
    """Swap a DeepSeek-V4, GLM-5 or Hunyuan 4 model's connections for ours, in place, and return the model.

    This is the half of `patch_model` that leaves the experts alone. The parameters are the same objects under the
    same keys, so optimisers and checkpoints are unaffected. In bf16 the results differ by rounding, since we keep the
    mixing coefficients in fp32. A model that is refused is left as it was, and a second call does nothing.
    """
    inner = layers.unwrapped(model)
    if not any(known(module) or isinstance(module, StockConnection) for module in inner.modules()):
        raise UsageError(
            f"{type(inner).__name__} ({inner.config.model_type}) has no connections of DeepSeek-V4, GLM-5 or "
            "Hunyuan 4; add_hyper_connections gives connections to a model that has none"
        )
    config, swaps, checked = inner.config.get_text_config(decoder=True), {}, set()
    for index, layer in enumerate(module for module in inner.modules() if hasattr(module, CONNECTIONS[0])):
        for offset, name in enumerate(CONNECTIONS):
            # PEFT's `modules_to_save` holds a copy for each adapter.
            for theirs in filter(known, getattr(layer, name).modules()):
                layers.check_replaceable(layer)
                if private.offloaded(theirs):
                    raise UsageError("this model's connections are offloaded: load it with them in memory")
                if (form := (type(layer), getattr(layer, "block_type", None))) not in checked:
                    _check_forward(layer, type(theirs), config)
                    checked.add(form)
                swaps[theirs] = StockConnection(theirs, config, 2 * index + offset)

    for parent in list(inner.modules()):
        for name, child in list(parent.named_children()):
            if child in swaps:
                parent.add_module(name, swaps[child])
    return model


def known(module: nn.Module) -> bool:
    return type(module).__name__ in KINDS and type(module).__module__.startswith("transformers.")


class StockConnection(HyperConnection):
    """A connection that holds a family's parameters under the family's names, and answers to ours too."""

    def __init__(self, theirs: Any, config: Any, layer_index: int) -> None:
        with torch.device("meta"):
            super().__init__(
                config.hidden_size,
                streams=config.hc_mult,
                layer_index=layer_index,
                kind=KINDS[type(theirs).__name__],
                sinkhorn_iters=getattr(theirs, "hc_sinkhorn_iters", 1),
                eps=theirs.hc_eps,
                norm_eps=config.rms_norm_eps,
            )
        del self.weight, self.bias, self.scale
        self.fn, self.base, self.scale = theirs.fn, theirs.base, theirs.scale
        self.post_magnitude = getattr(theirs, "hc_post_magnitude", 2.0)
        self.train(theirs.training)

    def forward(self, x: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        h, state = self.linked_read(x)
        if self.kind == "identity":  # Hunyuan's post is `magnitude * sigmoid + eps`, and it returns no res.
            return _Write(self, state._replace(post=state.post * (self.post_magnitude / 2) + self.eps)), h
        return _Write(self, state), _Write(self, state), h

    def warn_if_narrowed(self, weight: Tensor) -> None:
        super().warn_if_narrowed(self.base)  # GLM-5 itself keeps `fn` in the model's dtype.

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in THEIR_NAMES:
                raise
            return getattr(self, THEIR_NAMES[name])  # Sharding may show a parameter through a property.


class _Write:
    """Passes for `post` or `res` in a layer's write. It notes the branch's output, and the `+` runs the fused op."""

    def __init__(self, connection: HyperConnection, state: ReadState, y: Tensor | None = None) -> None:
        self.connection, self.state, self.y = connection, state, y

    def _unchanged(self, *args: Any) -> Self:
        return self

    to = float = unsqueeze = transpose = _unchanged

    def __mul__(self, y: Tensor) -> "_Write":
        return _Write(self.connection, self.state, y.squeeze(-2))

    def __add__(self, mixed_streams: Any) -> Tensor:
        return NotImplemented if self.y is None else self.connection.write(self.state, self.y)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`res.mT @ streams` arrives here, and under torch.compile so do `*` and `+`, with their sides swapped."""
        if function is torch.matmul:
            return args[0]
        write, other = args if isinstance(args[0], _Write) else reversed(args)
        if function is Tensor.mul:
            return write.__mul__(other)
        return write.__add__(other) if function is Tensor.add else NotImplemented


def _check_forward(layer: nn.Module, their_class: Any, config: Any) -> None:
    """Check, with stubs for the branches and random connections, that the layer gives the same with ours."""
    if (children := {name for name, _ in layer.named_children()}) != {*PARTS, *CONNECTIONS}:
        raise versions.moved(f"{type(layer).__name__} has the parts {sorted(children)}")

    def forward(connections: dict[str, Any], x: Tensor) -> Tensor:
        stubs = {name: layers.Stub(1 + index / 4) for index, name in enumerate(PARTS)}
        for extras in range(3):  # A family's attention returns its output alone, or with one or two extras.
            stubs["self_attn"].extras = extras
            with suppress(ValueError):
                out = type(layer).forward(layers.with_children(layer, stubs | connections), x)
                return out[0] if isinstance(out, tuple) else out
        raise ValueError("its attention returns something new")

    def run() -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(0)
        theirs = {name: their_class(config).float() for name in CONNECTIONS}
        for parameter in nn.ModuleDict(theirs).parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
        ours = {name: StockConnection(connection, config, 0) for name, connection in theirs.items()}
        x = torch.randn(1, 2, config.hc_mult, config.hidden_size, generator=generator, dtype=torch.float32)
        with use_backend("portable"):  # A model on a GPU should not wait for the CPU's kernels to be built.
            return forward(ours, x), forward(theirs, x)

    layers.dry_run(layer, "the connection that we fuse", run)
