"""Each layer's forward and backward, timed in turns with `torch.compile` of `mhc.reference`, and with Liger-Kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc import reference
from mhc.doctor import layers
from mhc.doctor.sizes import STREAMS, Size
from mhc.doctor.timing import Work, best_seconds, ready

DEPTH = 4  # connections in a stack


@functools.cache
def bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in a copy far larger than the caches."""
    source, target = torch.ones(2, 1 << (25 if device.type == "cpu" else 27), device=device)
    return 2 * source.nbytes / best_seconds([lambda: target.copy_(source)], device)[0]


def copy_rate(device: torch.device) -> str:
    return f"{bandwidth(device) / 1e9:,.0f} GB/s"


def connections(size: Size, form: str, liger: bool) -> str:
    """Around branches that do nothing. The baselines' weights are in the streams' dtype, which is faster than fp32."""
    count, x = 1 if form == "HyperConnection" else DEPTH, size.data(STREAMS, size.dim)
    layer = layers.connections(size, form, _nothing, count)
    weights = [weight.detach().to(size.dtype).requires_grad_() for weight in layer.parameters()]

    def compiled() -> Work:
        formula = layers.plain_connections(form, _nothing, _compiled)
        return _both_ways(lambda x: formula(x, *weights), x, weights)

    def ligers() -> Work:
        from liger_kernel.transformers.mhc import LigerMHC

        options = {"hc": STREAMS, "c": size.dim, "phi_dtype": size.dtype, "allow_fp32": size.dtype == torch.float32}
        other = nn.Sequential(*(LigerMHC(nn.Identity(), **options) for _ in range(count))).to(size.device)
        return _both_ways(other, x, list(other.parameters()))

    # Each tensor is read or written once each way, and between two connections the streams are not read back.
    rows = count * (7 * STREAMS + 5) - (count - 1) * 2 * STREAMS
    baselines = {"torch.compile": compiled} | ({"Liger": ligers} if liger else {})
    return _compare(_both_ways(layer, x, list(layer.parameters())), baselines, size, rows * x[:, 0].nbytes)


def moe(size: Size, quant: str, liger: bool = False) -> str:
    """The baselines are not quantised. Liger has no router, and gets the plain one."""
    (layer, weights), x = layers.moe_layer(size, quant, quant), size.data(size.dim)
    (router, *experts), bias = weights, torch.zeros(size.experts, device=size.device)

    def compiled() -> Work:
        return _both_ways(lambda x: _compiled(reference.moe)(x, router, bias, *experts, size.top_k), x, weights)

    def ligers() -> Work:
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

        def other(x: Tensor) -> Tensor:
            expert_idx, shares, _ = reference.route(x, router.to(x.dtype), bias, size.top_k)
            return LigerFusedMoEFunction.apply(x, *experts, expert_idx.int(), shares)

        return _both_ways(other, x, weights)

    least = 5 * x.nbytes + 3 * sum(weight.nbytes for weight in experts)
    flops = 18 * size.tokens * size.top_k * size.dim * size.hidden
    baselines = {"Liger": ligers} if liger else {"torch.compile": compiled}
    return _compare(_both_ways(layer, x, weights), baselines, size, least, flops)


def _nothing(h: Tensor) -> Tensor:
    return h


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def _both_ways(function: Callable[[Tensor], Tensor], x: Tensor, weights: Sequence[Tensor]) -> Work:
    """Runs once here, so that building and tuning come before any timing."""
    x = x.detach().requires_grad_()
    upstream = torch.randn_like(function(x))

    def work() -> object:
        return torch.autograd.grad(function(x), [x, *weights], upstream)

    work()
    return work


def _compare(ours: Work, baselines: dict[str, Callable[[], Work]], size: Size, least: int, flops: int = 0) -> str:
    """`least` is the fewest bytes that the layer could move."""
    works, broken = ready(baselines)
    mine, *others = best_seconds([ours, *works.values()], size.device)
    rates = f"{1000 * mine:.2f} ms, {least / mine / bandwidth(size.device):.0%} of the bandwidth"
    rates += f", {flops / mine / 1e12:.3g} TFLOP/s" if flops else ""
    ratios = (f"{name} {1000 * t:.2f} ms ({t / mine:.2f}x ours)" for name, t in zip(works, others, strict=True))
    return "; ".join([rates, *ratios, *broken])
