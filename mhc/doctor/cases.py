"""Each op and layer, with random inputs, beside its formula in `mhc.reference`. Shapes are as there."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc import ops, reference
from mhc.nn import HyperConnection, HyperSequential, MoE, SinglePassSequential

STREAMS, EXPERTS, TOP_K = 4, 8, 4


class Size(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    tokens: int
    dim: int

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {self.tokens} x {self.dim}"

    @property
    def hidden(self) -> int:
        return self.dim // 4

    def data(self, *shape: int) -> Tensor:
        """[tokens, *shape]"""
        return self.fp32(*shape).to(self.dtype)

    def fp32(self, *shape: int) -> Tensor:
        return torch.randn(self.tokens, *shape, device=self.device)

    def expert_idx(self) -> Tensor:
        """An uneven load, in which the last expert gets nothing."""
        scores = self.fp32(EXPERTS - 1) + torch.linspace(0, 2, EXPERTS - 1, device=self.device)
        return scores.topk(TOP_K).indices


@dataclass
class Case:
    """`ours` and `formula` take the inputs, then the weights. Inputs and results have an entry for each token."""

    ours: Callable[..., Any]
    formula: Callable[..., Any]
    inputs: list[Tensor]
    weights: list[Tensor] = field(default_factory=list)
    quant: str = "none"


def sinkhorn(size: Size) -> Case:
    return Case(ops.sinkhorn, reference.sinkhorn, [2 * size.fp32(STREAMS, STREAMS)])


@torch.no_grad()
def trained_connection(size: Size, branch: Callable[[Tensor], Tensor]) -> HyperConnection:
    """With weights that tell the streams apart, which a new connection's do not."""
    layer = HyperConnection(size.dim, branch, streams=STREAMS)
    layer.weight.normal_(std=layer.weight.shape[1] ** -0.5)
    layer.bias.normal_()
    layer.scale.uniform_(0.5, 1.0)
    return layer.to(size.device)


def read_streams(size: Size) -> Case:
    def formula(x: Tensor, *weights: Any) -> tuple[Tensor, ...]:
        pre, post, res = reference.coefficients(x, *weights)
        return reference.read(x, pre), post, res

    weights: list[Tensor] = list(trained_connection(size, torch.sin).parameters())
    return Case(ops.read_streams, formula, [size.data(STREAMS, size.dim)], weights)


def write_streams(size: Size) -> Case:
    inputs = [size.data(STREAMS, size.dim), size.data(size.dim), size.fp32(STREAMS), size.fp32(STREAMS, STREAMS)]
    return Case(ops.write_streams, reference.write, inputs)


def _by_slot(rows: Tensor, dest: Tensor) -> Tensor:
    """[T*k, ...] in the experts' order -> [T, k, ...]."""
    return rows.index_select(0, dest).unflatten(0, (-1, TOP_K))


def dispatch(size: Size, quant: str) -> Case:
    """Each slot's row, and how far the expert whose rows it lies among is from the one that it chose."""

    def ours(x: Tensor, expert_idx: Tensor) -> tuple[Tensor, Tensor]:
        sent = ops.dispatch(x, expert_idx, EXPERTS, quant=quant, dequantize=True)
        owner = (sent.dest[:, None] >= sent.counts.cumsum(0)).sum(-1).view_as(expert_idx)
        return _by_slot(sent.rows, sent.dest), (owner - expert_idx).float()

    def formula(x: Tensor, expert_idx: Tensor) -> tuple[Tensor, Tensor]:
        return reference.rounded(x, quant)[:, None].expand(-1, TOP_K, -1), torch.zeros_like(expert_idx)

    return Case(ours, formula, [size.data(size.dim), size.expert_idx()], quant=quant)


def dispatch_codes(size: Size, static: bool) -> Case:
    """int8 codes, which have no gradient: with a fixed scale and offset, or smoothed for each expert."""
    scale = torch.tensor([24.0]) if static else torch.rand(EXPERTS, size.dim) + 0.5
    offset = torch.tensor([3.0], device=size.device) if static else None

    @torch.no_grad()
    def ours(x: Tensor, expert_idx: Tensor) -> Tensor:
        options: dict[str, Any] = {"scale": scale.to(x.device), "offset": offset}
        sent = ops.dispatch(x, expert_idx, EXPERTS, quant="int8-static" if static else "int8", **options)
        return _by_slot(sent.rows.float() if sent.scales is None else sent.rows * sent.scales[:, None], sent.dest)

    @torch.no_grad()
    def formula(x: Tensor, expert_idx: Tensor) -> Tensor:
        if static:
            return (24 * x + 3).round().clamp(-128, 127)[:, None].expand(-1, TOP_K, -1)
        return reference.rounded(x[:, None] * scale.to(x)[expert_idx], "int8")

    return Case(ours, formula, [size.data(size.dim), size.expert_idx()], quant="int8")


def combine(size: Size) -> Case:
    order = torch.randperm(size.tokens * TOP_K)
    order, dest = order.to(size.device), order.argsort().to(size.device, torch.int32)
    return Case(
        lambda rows, weights: ops.combine(rows.flatten(0, 1).index_select(0, order), dest, weights),
        lambda rows, weights: (rows * weights[..., None]).sum(1),
        [size.data(TOP_K, size.dim), size.fp32(TOP_K)],
    )


def swiglu(size: Size, limit: float | None) -> Case:
    ours, formula = (functools.partial(function, limit=limit) for function in (ops.swiglu, reference.swiglu))
    return Case(ours, formula, [size.data(2 * size.hidden)])


def grouped_linear(size: Size) -> Case:
    owner = size.expert_idx()[:, 0].cpu().sort().values
    counts = torch.bincount(owner, minlength=EXPERTS).to(size.device)
    weight = torch.randn(EXPERTS, 2 * size.hidden, size.dim, device=size.device).to(size.dtype)

    def formula(rows: Tensor, owner: Tensor, weight: Tensor) -> Tensor:
        return torch.cat([rows[owner == expert] @ matrix.T for expert, matrix in enumerate(weight)])

    inputs = [size.data(size.dim), owner.to(size.device)]
    return Case(lambda rows, _, weight: ops.grouped_linear(rows, weight, counts), formula, inputs, [weight])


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


def stack(size: Size, form: str) -> Case:
    layer = connections(size, form, torch.tanh, 1 if form == "HyperConnection" else 3)
    inputs = [size.data(STREAMS, size.dim)]
    return Case(lambda x, *_: layer(x), plain_connections(form, torch.tanh), inputs, list(layer.parameters()))


def moe_layer(size: Size, quant: str, expert_quant: str) -> tuple[MoE, list[Tensor]]:
    """The layer, and the weights of its router and experts."""
    layer = MoE(size.dim, size.hidden, EXPERTS, TOP_K, quant=quant, expert_quant=expert_quant)
    layer.to(size.device, size.dtype)
    return layer, [layer.router.weight, layer.experts.gate_up, layer.experts.down]


def moe(size: Size, quant: str, expert_quant: str) -> Case:
    """The formula is given our choice of experts, since a near tie may fall either way."""
    (layer, weights), x = moe_layer(size, quant, expert_quant), size.data(size.dim)

    def formula(x: Tensor, expert_idx: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        options: dict[str, Any] = {"quant": quant, "expert_quant": expert_quant, "expert_idx": expert_idx}
        return reference.moe(x, router, router.new_zeros(EXPERTS), gate_up, down, TOP_K, **options)

    inputs = [x, layer.router(x).expert_idx.long()]
    return Case(lambda x, *_: layer(x), formula, inputs, weights, quant if expert_quant == "none" else expert_quant)


CASES: dict[str, Callable[[Size], Case]] = {
    "sinkhorn": sinkhorn,
    "read_streams": read_streams,
    "write_streams": write_streams,
    **{f"dispatch {quant}": functools.partial(dispatch, quant=quant) for quant in ("none", "int8", "fp8")},
    "dispatch int8, smoothed": functools.partial(dispatch_codes, static=False),
    "dispatch int8-static": functools.partial(dispatch_codes, static=True),
    "combine": combine,
    "swiglu": functools.partial(swiglu, limit=None),
    "swiglu, clamped": functools.partial(swiglu, limit=1.5),
    "grouped_linear": grouped_linear,
    "HyperConnection": functools.partial(stack, form="HyperConnection"),
    "HyperSequential": functools.partial(stack, form="HyperSequential"),
    "HyperSequential, recompute": functools.partial(stack, form="recomputing"),
    "SinglePassSequential": functools.partial(stack, form="SinglePassSequential"),
    "MoE": functools.partial(moe, quant="none", expert_quant="none"),
    "MoE, int8 dispatch": functools.partial(moe, quant="int8", expert_quant="none"),
    "MoE, int8 experts": functools.partial(moe, quant="int8", expert_quant="int8"),
    "MoE, fp8 experts": functools.partial(moe, quant="fp8", expert_quant="fp8"),
}
