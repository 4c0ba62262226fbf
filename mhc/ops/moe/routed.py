"""The routed experts as one op: its checks, its fakes and its autograd. `passes` has the arithmetic."""

from typing import Any, NamedTuple

from torch import Tensor

from mhc import private
from mhc.backends import requested
from mhc.backends.interface import Plan, compute_dtype
from mhc.errors import UsageError
from mhc.ops import checks
from mhc.ops.library import int32, like, op
from mhc.ops.moe import deferred
from mhc.ops.moe.lora import LoRA, factors, lora_op
from mhc.ops.moe.passes import Passes, Settings
from mhc.ops.moe.steps import TRAINABLE_QUANTS, for_products, gradient_dtype
from mhc.ops.weight_cache import accumulated, leaf


class Received(NamedTuple):
    """What is known of T tokens that came from other ranks."""

    slots: int  # how many of their T*k slots are for the experts here
    codes: Tensor | None = None  # [T, dim], if they came quantised; x is then a `placeholder`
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
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
) -> Tensor:
    """The weighted sum of each token's experts: x [T, dim] -> [T, dim].

    expert_idx, weights: [T, k]. A slot whose id names no expert, such as -1, adds nothing.
    gate_up: [E, 2*hidden, dim], gate first. down: [E, dim, hidden].
    quant: the experts see x rounded to "int8" or "fp8"; the gradient passes straight through.
    expert_quant: both matmuls, and those for their inputs' gradients, take "int8" or "fp8" operands.
    gate_up_lora, down_lora: adapters, of any floating dtype, whose matmuls run unquantised in the rows' dtype.

    Experts that need no gradient are not given one, and may be bf16 or fp16 while x is fp32.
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
    settings = slots, quant, expert_quant, None if limit is None else float(limit), requested()
    if gate_up_lora is None and down_lora is None:
        return routed_op(*tensors, *settings)[0]
    first, second = (
        factors("gate_up_lora", gate_up_lora, gate_up.shape, x),
        factors("down_lora", down_lora, down.shape, x),
    )
    return lora_op(*tensors, *first, *second, *settings)[0]


def _fake(x: Tensor, expert_idx: Tensor, gate_up: Tensor, slots: int | None) -> tuple[Tensor, ...]:
    rows = expert_idx.numel() if slots is None else slots
    plan = (expert_idx.new_empty(size) for size in (expert_idx.numel(), rows, gate_up.shape[0]))
    return like(x), x.new_empty(rows, gate_up.shape[1]), *plan


def _fake_gradients(
    grad: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, frozen: bool, request: str
) -> tuple[Tensor, ...]:
    if frozen:
        return like(grad), like(weights), grad.new_empty(0), grad.new_empty(0)
    dexperts = (
        matrix.new_empty(matrix.shape, dtype=gradient_dtype(request, grad, matrix)) for matrix in (gate_up, down)
    )
    return like(grad), like(weights), *dexperts


def _flops(weights: Tensor, down: Tensor, slots: int | None) -> int:
    return 6 * (weights.numel() if slots is None else slots) * down.shape[1] * down.shape[2]


@op("routed_swiglu", _fake, flops=_flops, placeholder_in="x")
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
    settings = Settings(slots, quant, expert_quant, limit, request)
    passes = Passes(x, codes, scales, expert_idx, weights, gate_up, down, settings)
    return *passes.forward(), *passes.plan


@op(
    "routed_swiglu_backward",
    _fake_gradients,
    flops=lambda weights, down, slots, frozen: _flops(weights, down, slots) * (1 if frozen else 2),
    placeholder_in="x",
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
    settings = Settings(slots, quant, expert_quant, limit, request)
    passes = Passes(x, codes, scales, expert_idx, weights, gate_up, down, settings, Plan(dest, order, counts))
    return passes.backward(grad, pre, lambda work: grad.new_empty(0) if frozen else work())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.frozen, ctx.leaves = not any(ctx.needs_input_grad[5:7]), [leaf(matrix) for matrix in inputs[5:7]]
    tokens = (None,) * 3 if ctx.frozen else inputs[:3]  # Only gate_up's gradient needs them.
    ctx.save_for_backward(*tokens, *inputs[3:7], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = Settings(*inputs[7:])


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 12
    x, *saved = ctx.saved_tensors
    if ctx.frozen:
        dx, dweights, *_ = routed_backward_op(grad, grad, *saved, True, *ctx.settings)  # The second is not read.
        return dx, None, None, None, dweights, *[None] * 7
    if deferred.wanted() and not private.intercepted([grad]):  # Compiled code cannot put it off.
        *inputs, pre, dest, order, counts = (None if tensor is None else tensor.contiguous() for tensor in saved)
        passes = Passes(x, *inputs, ctx.settings, Plan(dest, order, counts))  # type: ignore[arg-type,call-arg]
        dx, dweights, *later = passes.backward(grad.contiguous(), pre, lambda work: work)  # type: ignore[arg-type]
        deferred.put_off(saved[4:6], lambda: [work() for work in later])
        return dx, None, None, None, dweights, *[None] * 7
    dx, dweights, *dexperts = routed_backward_op(grad, x, *saved, False, *ctx.settings)
    return dx, None, None, None, dweights, *map(accumulated, ctx.leaves, dexperts), *[None] * 5


routed_op.register_autograd(_backward, _save)
