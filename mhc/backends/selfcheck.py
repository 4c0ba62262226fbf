"""Comparing a back end with the portable path, forward and backward, on inputs made up for the purpose."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import ModuleType

import torch
from torch import Tensor

from mhc.backends import portable
from mhc.backends.interface import HALF, Bins, Call, Mixing, part_sizes

Trial = Callable[[ModuleType], Sequence[Tensor | None]]


def variant(call: Call) -> Call:
    """The call without its sizes: one check stands for all calls of a variant."""
    bins = call.bins
    if bins is not None:
        start = int(bins.end - bins.start < bins.num_experts)
        bins = Bins(8, start, 8 - start, None if bins.capacity is None else 5)
    return call._replace(tokens=0, dim=0, top_k=0, bins=bins, experts=0, out_dim=0)


def fault(backend: ModuleType, call: Call) -> str | None:
    """What is wrong with the back end on a small call like this one, if anything."""
    small = variant(call)._replace(
        tokens=21, dim=min(call.dim, 512), top_k=2, experts=4, out_dim=min(call.out_dim, 512)
    )
    try:
        with getattr(backend, "on_trial", nullcontext)(call.device):
            found = error(backend, trial(small))
    except Exception as failure:  # A kernel can fail in any way; the caller reports it.
        return f"{type(failure).__name__}: {failure}"
    return None if found <= tolerance(call) else f"it differs from the portable path by {found:.2g}, relative"


def tolerance(call: Call) -> float:
    if call.quant != "none":  # Hardware may round a code the other way.
        return 0.04 if call.quant == "fp8" else 0.02
    # On an accelerator, fp32 products may run at reduced precision (TF32).
    return 0.02 if call.dtype in HALF else 1e-4 if call.device.type == "cpu" else 5e-3


def error(backend: ModuleType, run: Trial) -> float:
    """The largest relative error, in norm, among the results. Indices must be equal."""
    worst = 0.0
    for got, want in zip(run(backend), run(portable), strict=True):
        if got is None and want is None:
            continue
        if got is None or want is None or got.shape != want.shape or got.dtype != want.dtype:
            return math.inf
        if want.dtype == torch.int32 and not torch.equal(got, want):
            return math.inf
        got, want = got.cpu().double(), want.cpu().double()
        relative = (got - want).norm() / want.norm().clamp(min=1e-30)
        worst = max(worst, relative.nan_to_num(nan=math.inf).item())
    return worst


def trial(call: Call) -> Trial:
    """A function that runs the call's op, forward and backward, on any back end with the same inputs."""
    return _TRIALS[call.op](call, _Inputs(call))


class _Inputs:
    """Random tensors from a generator of their own, so that the user's random state is untouched."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.generator = torch.Generator().manual_seed(0)

    def fp32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").to(self.call.device)

    def data(self, *shape: int) -> Tensor:
        return self.fp32(*shape).to(self.call.dtype)

    def expert_idx(self, experts: int) -> Tensor:
        return self.fp32(self.call.tokens, experts).topk(self.call.top_k).indices.int()


def _sinkhorn(call: Call, draw: _Inputs) -> Trial:
    logits, grad = (draw.fp32(call.tokens, call.streams, call.streams) for _ in range(2))
    return lambda b: [
        b.sinkhorn(logits, call.iters, 1e-6),
        b.sinkhorn_backward(grad, logits, call.iters, 1e-6),
    ]


def _read(call: Call, draw: _Inputs) -> Trial:
    t, n, dim, mixing = call.tokens, call.streams, call.dim, Mixing(call.kind, call.iters)
    sizes = part_sizes(call.kind, n)
    weight = draw.fp32(sum(sizes), n * dim) / math.sqrt(n * dim)
    inputs = draw.data(t, n, dim), weight, draw.fp32(sum(sizes)), 1 + draw.fp32(len(sizes)) / 4
    grads = draw.data(t, dim), draw.fp32(t, n), draw.fp32(t, n, n), draw.data(t, n, dim)

    def run(b: ModuleType) -> list[Tensor | None]:
        results = b.read(*inputs, mixing)
        return [*results, *b.read_backward(*inputs, *results[3:], *grads, mixing)]

    return run


def _write(call: Call, draw: _Inputs) -> Trial:
    t, n, dim = call.tokens, call.streams, call.dim
    x, grad, y = draw.data(t, n, dim), draw.data(t, n, dim), draw.data(t, dim)
    post, res = draw.fp32(t, n), draw.fp32(t, n, n)
    return lambda b: [
        b.write(x, y, post, res),
        *b.write_backward(grad, y, post),
        *b.mix_backward(grad, x, res),
    ]


def _dispatch(call: Call, draw: _Inputs) -> Trial:
    bins = call.bins
    assert bins is not None
    x, expert_idx = draw.data(call.tokens, call.dim), draw.expert_idx(bins.num_experts)
    scale = offset = None
    if call.quant == "int8-static":
        scale, offset = 30 + draw.fp32(1), draw.fp32(1)
    elif call.smoothed:
        scale = draw.fp32(bins.end - bins.start, call.dim).exp()

    def run(b: ModuleType) -> list[Tensor | None]:
        rows, scales, plan = b.dispatch(x, expert_idx, bins, call.quant, scale, offset)
        if call.quant == "none" or scale is not None:
            return [rows, scales, *plan]
        return [
            rows,
            scales,
            *plan,
            b.dispatch(x, expert_idx, bins, call.quant, dequantize=True, plan=plan)[0],
        ]

    return run


def _combine(call: Call, draw: _Inputs) -> Trial:
    slots = call.tokens * call.top_k
    rows, grad = draw.data(slots, call.dim), draw.data(call.tokens, call.dim)
    weights = draw.fp32(call.tokens, call.top_k)
    dest = draw.fp32(slots).argsort().int().view_as(weights) - 1  # One slot has no row, and one row no slot.
    return lambda b: [b.combine(rows, dest, weights), *b.combine_backward(grad, rows, dest, weights)]


def _swiglu(call: Call, draw: _Inputs) -> Trial:
    pre, grad = draw.data(call.tokens, 2 * call.dim), draw.data(call.tokens, call.dim)
    weights, limit = draw.fp32(call.tokens), 1.5 if call.clamped else None
    return lambda b: [b.swiglu(pre, limit), *b.swiglu_backward(grad, pre, weights, limit)]


def _grouped_mm(call: Call, draw: _Inputs) -> Trial:
    rows, grad = draw.data(call.tokens, call.dim), draw.data(call.tokens, call.out_dim)
    weight = draw.data(call.experts, call.out_dim, call.dim)
    owner = draw.fp32(call.tokens, call.experts - 1).argmax(-1)  # The last expert gets nothing.
    counts = torch.bincount(owner, minlength=call.experts).int()
    return lambda b: [
        b.grouped_mm(rows, weight.mT, counts),
        b.grouped_mm(grad, weight, counts),
        b.grouped_mm_weight(grad, rows, counts),
    ]


_TRIALS = {
    "sinkhorn": _sinkhorn,
    "read_streams": _read,
    "write_streams": _write,
    "dispatch": _dispatch,
    "combine": _combine,
    "swiglu": _swiglu,
    "grouped_mm": _grouped_mm,
}
