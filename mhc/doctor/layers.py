"""Each layer, with random inputs, beside its formula in `mhc.reference`. Shapes are as there."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc import reference
from mhc.doctor.sizes import STREAMS, Size
from mhc.nn import HyperConnection, HyperSequential, MoE, SinglePassSequential


class Case(NamedTuple):
    """`formula` takes the layer's input and the other inputs, which all have an entry for each token; then weights."""

    layer: nn.Module
    formula: Callable[..., Tensor]
    inputs: list[Tensor]
    weights: list[Tensor]
    quant: str = "none"
    branch_dtype: torch.dtype | None = None


@torch.no_grad()
def trained_connection(size: Size, branch: Callable[[Tensor], Tensor]) -> HyperConnection:
    """With weights that tell the streams apart, which a new connection's do not."""
    layer = HyperConnection(size.dim, branch, streams=STREAMS)
    layer.weight.normal_(std=layer.weight.shape[1] ** -0.5)
    layer.bias.normal_()
    layer.scale.uniform_(0.5, 1.0)
    return layer.to(size.device)


def connections(size: Size, form: str, branch: Callable[[Tensor], Tensor], count: int) -> nn.Module:
    layers = [trained_connection(size, branch) for _ in range(count)]
    if form == "HyperConnection":
        return layers[0]
    if form == "SinglePassSequential":
        return SinglePassSequential(*layers)
    return HyperSequential(*layers, recompute=form == "recomputing")


def plain_connections(
    form: str, branch: Callable[[Tensor], Tensor], wrap: Callable[[Any], Any] = lambda function: function
) -> Callable[..., Tensor]:
    """A function of the streams, then each connection's weight, bias and scale. `wrap` is applied to one connection."""
    step = wrap(reference.single_pass_connection if form == "SinglePassSequential" else reference.connection)

    def formula(x: Tensor, *weights: Tensor) -> Tensor:
        each = [weights[start : start + 3] for start in range(0, len(weights), 3)]
        if form != "SinglePassSequential":
            return functools.reduce(lambda x, own: step(x, branch, *own), each, x)
        # In place of None, and with a gradient like the later ones, so that one compiled graph serves them all.
        pre = torch.eye(STREAMS, dtype=x.dtype, device=x.device)[0].repeat(len(x), 1).requires_grad_()
        for own in each:
            x, pre = step(x, pre, branch, *own)
        return reference.read(x, pre)

    return formula


def stack(size: Size, form: str, branch_dtype: torch.dtype | None = None) -> Case:
    layer = connections(
        size, form, lambda h: h.tanh().to(branch_dtype or h.dtype), 1 if form == "HyperConnection" else 3
    )
    formula = plain_connections(form, torch.tanh)
    return Case(layer, formula, [size.data(STREAMS, size.dim)], list(layer.parameters()), branch_dtype=branch_dtype)


def moe_layer(size: Size, quant: str, expert_quant: str) -> tuple[MoE, list[Tensor]]:
    """The layer, and the weights of its router and experts."""
    with size.wide_device:  # A GPU draws weights far faster than its host.
        layer = MoE(size.dim, size.hidden, size.experts, size.top_k, quant=quant, expert_quant=expert_quant)
    layer.to(size.device, size.dtype)
    return layer, [layer.router.weight, layer.experts.gate_up, layer.experts.down]


def moe(size: Size, quant: str, expert_quant: str) -> Case:
    """The formula is given our choice of experts, since a near tie may fall either way."""
    (layer, weights), x = moe_layer(size, quant, expert_quant), size.data(size.dim)

    def formula(x: Tensor, expert_idx: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        options: dict[str, Any] = {"quant": quant, "expert_quant": expert_quant, "expert_idx": expert_idx}
        return reference.moe(x, router, router.new_zeros(size.experts), gate_up, down, size.top_k, **options)

    inputs = [x, layer.router(x).expert_idx.long()]
    return Case(layer, formula, inputs, weights, quant if expert_quant == "none" else expert_quant)


CASES: dict[str, Callable[[Size], Case]] = {
    "HyperSequential": functools.partial(stack, form="HyperSequential"),
    "MoE": functools.partial(moe, quant="none", expert_quant="none"),
    "HyperConnection": functools.partial(stack, form="HyperConnection"),
    "HyperSequential, recompute": functools.partial(stack, form="recomputing"),
    "HyperSequential, bf16 branches": functools.partial(stack, form="HyperSequential", branch_dtype=torch.bfloat16),
    "SinglePassSequential": functools.partial(stack, form="SinglePassSequential"),
    "MoE, int8 dispatch": functools.partial(moe, quant="int8", expert_quant="none"),
    "MoE, int8 experts": functools.partial(moe, quant="int8", expert_quant="int8"),
    "MoE, fp8 experts": functools.partial(moe, quant="fp8", expert_quant="fp8"),
}
