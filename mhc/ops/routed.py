"""Dispatch, SwiGLU experts and combine inside one autograd boundary.

Backward needs only x and the pre-activations. It dispatches x again, and takes the routing weights'
gradient from the hidden activation, so neither the experts' input rows nor their output rows are kept.
"""

from typing import Any

import torch
from torch import Tensor

from mhc.backends import requested
from mhc.backends.interface import LARGEST_CODE, Bins, Plan, compute_dtype
from mhc.backends.portable.routing import take
from mhc.errors import UsageError
from mhc.ops import checks
from mhc.ops.experts import activator, for_products, multiplier
from mhc.ops.library import like, op
from mhc.ops.routing import check_tokens, combiner, dispatcher

TRAINABLE_QUANTS = ("none", *LARGEST_CODE)


def routed_swiglu(
    x: Tensor,
    expert_idx: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    quant: str = "none",
    limit: float | None = None,
) -> Tensor:
    """The weighted sum of each token's experts: x [T, dim] -> [T, dim].

    expert_idx, weights: [T, k]. A slot whose id names no expert, such as -1, adds nothing.
    gate_up: [E, 2*hidden, dim], gate first. down: [E, dim, hidden].
    quant: the experts see x rounded to "int8" or "fp8"; the gradient passes straight through.
    """
    check_tokens(x, expert_idx)
    checks.one_of("quant", quant, TRAINABLE_QUANTS)
    checks.shape("weights", weights, expert_idx.shape, x)
    if down.ndim != 3:
        raise UsageError(f"down must be [experts, dim, hidden], not {list(down.shape)}")
    experts, dim, hidden = down.shape[0], x.shape[1], down.shape[2]
    checks.shape("down", down, (experts, dim, hidden), x)
    checks.shape("gate_up", gate_up, (experts, 2 * hidden, dim), x)
    x, gate_up, down = for_products(x, gate_up, down)
    weights = weights.to(compute_dtype(x.dtype))
    return routed_op(x, expert_idx.int(), weights, gate_up, down, quant, limit, requested())[0]


def _rows(
    request: str, x: Tensor, expert_idx: Tensor, experts: int, quant: str, plan: Plan | None
) -> tuple[Tensor, Plan]:
    bins = Bins(experts, 0, experts)
    backend = dispatcher(request, x, expert_idx.shape[1], bins, quant)
    rows, _, plan = backend.dispatch(x, expert_idx, bins, quant, dequantize=True, plan=plan)
    return rows, plan


@op("routed_swiglu")
def routed_op(
    x: Tensor,
    expert_idx: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    quant: str,
    limit: float | None,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output; then the pre-activations and the plan, for backward."""
    rows, plan = _rows(request, x, expert_idx, len(down), quant, None)
    pre = multiplier(request, rows, gate_up).grouped_mm(rows, gate_up.mT, plan.counts)
    rows = activator(request, pre, limit).swiglu(pre, limit)
    rows = multiplier(request, rows, down).grouped_mm(rows, down.mT, plan.counts)
    dest = plan.dest.view(weights.shape)
    return combiner(request, rows, dest).combine(rows, dest, weights), pre, *plan


@routed_op.register_fake
def _(x: Tensor, expert_idx: Tensor, weights: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    slots = expert_idx.numel()
    plan = (expert_idx.new_empty(size) for size in (slots, slots, gate_up.shape[0]))
    return *like(x), x.new_empty(slots, gate_up.shape[1]), *plan


@op("routed_swiglu_backward")
def routed_backward_op(
    grad: Tensor,
    x: Tensor,
    expert_idx: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    pre: Tensor,
    dest: Tensor,
    order: Tensor,
    counts: Tensor,
    frozen: bool,
    quant: str,
    limit: float | None,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, weights, gate_up and down; the last two are empty for frozen experts."""
    plan, first, second = (
        Plan(dest, order, counts),
        multiplier(request, pre, gate_up),
        multiplier(request, pre, down),
    )
    # Each `del` frees T*k rows before the next are made.
    grad_rows, _ = _rows(request, grad, expert_idx, len(down), "none", plan)
    dhidden = second.grouped_mm(grad_rows, down, counts)
    row_weights = take(weights.flatten(), order)
    dpre, hidden, dweights = activator(request, pre, limit).swiglu_backward(dhidden, pre, row_weights, limit)
    del dhidden
    ddown = down.new_empty(0) if frozen else second.grouped_mm_weight(grad_rows, hidden, counts)
    del grad_rows, hidden
    if frozen:
        dgate_up = gate_up.new_empty(0)
    else:
        dgate_up = first.grouped_mm_weight(dpre, _rows(request, x, expert_idx, len(down), quant, plan)[0], counts)
    drows, dest = first.grouped_mm(dpre, gate_up, counts), dest.view(weights.shape)
    dx = combiner(request, drows, dest).combine(drows, dest, torch.ones_like(weights))
    return dx, take(dweights, plan.dest).view(weights.shape), dgate_up, ddown


@routed_backward_op.register_fake
def _(grad: Tensor, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> Any:
    frozen = rest[4]
    return *like(x, weights), *((x.new_empty(0), x.new_empty(0)) if frozen else like(gate_up, down))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[5:]


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 8
    frozen = not any(ctx.needs_input_grad[3:5])
    dx, dweights, *dexperts = routed_backward_op(grad, *ctx.saved_tensors, frozen, *ctx.settings)
    return dx, None, dweights, *([None, None] if frozen else dexperts), None, None, None


routed_op.register_autograd(_backward, setup_context=_save)
