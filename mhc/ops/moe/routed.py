"""The experts' one forward and one backward: sort the tokens by expert, run SwiGLU, and sum each token's rows.

Backward needs only the tokens and the pre-activations. It gathers the tokens again, and takes the routing
weights' gradient from the hidden activation, so neither the experts' input rows nor their output rows are kept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc import private
from mhc.backends import requested
from mhc.backends.interface import Bins, Plan, compute_dtype
from mhc.backends.portable.routing import take, widen
from mhc.errors import UsageError
from mhc.ops import checks
from mhc.ops.library import int32, like, op
from mhc.ops.moe import deferred
from mhc.ops.moe.steps import (
    TRAINABLE_QUANTS,
    Codes,
    activator,
    combiner,
    dispatcher,
    for_products,
    matmul,
    weight_gradient,
)


class Received(NamedTuple):
    """What is known of T tokens that came from other ranks."""

    slots: int  # how many of their T*k slots are for the experts here
    codes: Tensor | None = None  # [T, dim], if they came quantised; x is then a `port`
    scales: Tensor | None = None  # [T]


def routed_swiglu(
    x: Tensor,
    expert_idx: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    quant: str = "none",
    limit: float | None = None,
    expert_quant: str = "none",
    received: Received | None = None,
) -> Tensor:
    """The weighted sum of each token's experts: x [T, dim] -> [T, dim].

    expert_idx, weights: [T, k]. A slot whose id names no expert, such as -1, adds nothing.
    gate_up: [E, 2*hidden, dim], gate first. down: [E, dim, hidden].
    quant: the experts see x rounded to "int8" or "fp8"; the gradient passes straight through.
    expert_quant: both matmuls, and those for their inputs' gradients, take "int8" or "fp8" operands.
    """
    checks.tokens(x, expert_idx)
    checks.one_of("quant", quant, TRAINABLE_QUANTS)
    checks.one_of("expert_quant", expert_quant, TRAINABLE_QUANTS)
    checks.shape("weights", weights, expert_idx.shape, x)
    if down.ndim != 3:
        raise UsageError(f"down must be [experts, dim, hidden], not {list(down.shape)}")
    checks.shape("down", down, (down.shape[0], x.shape[1], down.shape[2]), x)
    checks.shape("gate_up", gate_up, (down.shape[0], 2 * down.shape[2], x.shape[1]), x)
    x, gate_up, down = for_products(x, gate_up, down, quant=expert_quant)
    slots, codes, scales = received or (None, None, None)
    tensors = x, codes, scales, int32(expert_idx), weights.to(compute_dtype(x.dtype)), gate_up, down
    return routed_op(*tensors, slots, quant, expert_quant, None if limit is None else float(limit), requested())[0]


class _Sorter:
    """Moves between tokens [T, dim] and rows sorted by expert. The first gather sorts, and the rest use its plan."""

    plan: Plan

    def __init__(self, request: str, expert_idx: Tensor, bins: Bins, plan: Any = None) -> None:
        self.request, self.expert_idx, self.bins, self.plan = request, expert_idx, bins, plan

    def rows(self, x: Tensor | Codes, quant: str = "none") -> Tensor:
        """The rows' values, rounded to `quant` unless they are codes already."""
        return self._dispatch(x, quant, True)[0] if isinstance(x, Tensor) else self.rows(widen(*x))

    def codes(self, x: Tensor | Codes, quant: str) -> Codes:
        if isinstance(x, Tensor):
            return Codes(*self._dispatch(x, quant, False), x.dtype)
        scales = self.rows(x.scales[:, None])[:, 0]
        codes = x.codes.view(torch.int8).index_select(0, self.plan.order // self.expert_idx.shape[1])
        return Codes(codes.view(x.codes.dtype), scales, x.dtype)

    def summed(self, rows: Tensor, weights: Tensor) -> Tensor:
        dest = self.plan.dest.view(weights.shape)
        return combiner(self.request, rows, dest).combine(rows, dest, weights)

    def _dispatch(self, x: Tensor, quant: str, dequantize: bool) -> tuple[Tensor, Tensor]:
        backend = dispatcher(self.request, x, self.expert_idx.shape[1], self.bins, quant)
        rows, scales, self.plan = backend.dispatch(
            x, self.expert_idx, self.bins, quant, dequantize=dequantize, plan=self.plan
        )
        return rows, scales


def _tokens(x: Tensor, codes: Tensor | None, scales: Tensor | None) -> Tensor | Codes:
    return x.contiguous() if codes is None or scales is None else Codes(codes, scales, x.dtype)


def _fake(x: Tensor, expert_idx: Tensor, gate_up: Tensor, slots: int | None) -> tuple[Tensor, ...]:
    rows = expert_idx.numel() if slots is None else slots
    plan = (expert_idx.new_empty(size) for size in (expert_idx.numel(), rows, gate_up.shape[0]))
    return like(x), x.new_empty(rows, gate_up.shape[1]), *plan


def _fake_gradients(grad: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, frozen: bool) -> tuple[Tensor, ...]:
    return like(grad), like(weights), *(matrix.new_empty(0 if frozen else matrix.shape) for matrix in (gate_up, down))


def _flops(weights: Tensor, down: Tensor, slots: int | None) -> int:
    return 6 * (weights.numel() if slots is None else slots) * down.shape[1] * down.shape[2]


@op("routed_swiglu", _fake, flops=_flops, port_in="x")
def routed_op(
    x: Tensor,
    codes: Tensor | None,
    scales: Tensor | None,
    expert_idx: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    slots: int | None,
    quant: str,
    expert_quant: str,
    limit: float | None,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output; then the pre-activations and the plan, for backward."""
    sorter, tokens = _Sorter(request, expert_idx, Bins(len(down), 0, len(down), kept=slots)), _tokens(x, codes, scales)
    as_codes = expert_quant != "none" and quant in ("none", expert_quant)
    rows = sorter.codes(tokens, expert_quant) if as_codes else sorter.rows(tokens, quant)
    pre = matmul(request, rows, gate_up, sorter.plan.counts, True, expert_quant)
    rows = activator(request, pre, limit).swiglu(pre, limit)
    rows = matmul(request, rows, down, sorter.plan.counts, True, expert_quant)
    return sorter.summed(rows, weights), pre, *sorter.plan


@op(
    "routed_swiglu_backward",
    _fake_gradients,
    flops=lambda weights, down, slots, frozen: _flops(weights, down, slots) * (1 if frozen else 2),
    port_in="x",
)
def routed_backward_op(
    grad: Tensor,
    x: Tensor,
    codes: Tensor | None,
    scales: Tensor | None,
    expert_idx: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    pre: Tensor,
    dest: Tensor,
    order: Tensor,
    counts: Tensor,
    frozen: bool,
    slots: int | None,
    quant: str,
    expert_quant: str,
    limit: float | None,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, weights, gate_up and down; the last two are empty for frozen experts."""
    saved = x, codes, scales, expert_idx, weights, gate_up, down, pre, dest, order, counts
    settings = slots, quant, expert_quant, limit, request
    return _gradients(grad, saved, settings, lambda work: down.new_empty(0) if frozen else work())


def _gradients(grad: Tensor, saved: Any, settings: Any, when: Callable[[Callable[[], Tensor]], Any]) -> tuple[Any, ...]:
    """The matmul for each weight's gradient is given to `when`, which runs it, drops it or keeps it for later."""
    x, codes, scales, expert_idx, weights, gate_up, down, pre, dest, order, counts = saved
    slots, quant, expert_quant, limit, request = settings
    sorter = _Sorter(request, expert_idx, Bins(len(down), 0, len(down), kept=slots), Plan(dest, order, counts))

    def gradient_of(weight: Tensor, left: Callable[[], Tensor], right: Callable[[], Tensor]) -> Any:
        return when(lambda: weight_gradient(request, left(), right(), weight, counts))

    rows = sorter.rows(grad) if expert_quant == "none" else sorter.codes(grad, expert_quant)
    dpre, hidden, dweights = activator(request, pre, limit).swiglu_backward(
        matmul(request, rows, down, counts, False, expert_quant), pre, take(weights.flatten(), order), limit
    )
    ddown = gradient_of(down, _held(rows) if isinstance(rows, Tensor) else partial(sorter.rows, grad), _held(hidden))
    del rows, hidden  # T*k rows each, freed before the next are made.
    dgate_up = gradient_of(gate_up, _held(dpre), lambda: sorter.rows(_tokens(x, codes, scales), quant))
    dx = sorter.summed(matmul(request, dpre, gate_up, counts, False, expert_quant), torch.ones_like(weights))
    return dx, take(dweights, dest).view(weights.shape), dgate_up, ddown


def _held(rows: Tensor) -> Callable[[], Tensor]:
    return lambda: rows


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:7], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[7:]


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 12
    frozen = not any(ctx.needs_input_grad[5:7])
    if deferred.wanted() and not frozen and not private.intercepted([grad]):  # Compiled code cannot put it off.
        x, *others = saved = ctx.saved_tensors
        contiguous = x, *(None if tensor is None else tensor.contiguous() for tensor in others)
        dx, dweights, *later = _gradients(grad.contiguous(), contiguous, ctx.settings, lambda work: work)
        deferred.put_off(saved[5:7], lambda: [work() for work in later])
        return dx, None, None, None, dweights, *[None] * 7
    dx, dweights, *dexperts = routed_backward_op(grad, *ctx.saved_tensors, frozen, *ctx.settings)
    return dx, None, None, None, dweights, *([None, None] if frozen else dexperts), *[None] * 5


routed_op.register_autograd(_backward, _save)
