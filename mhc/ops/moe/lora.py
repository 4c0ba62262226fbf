"""Routed experts with low-rank adapters (LoRA), applied to the sorted rows as two thin matmuls.

Neither `W + sBA` nor a frozen weight's gradient is ever made. The adapters' matmuls are never quantised.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc.backends.interface import Plan
from mhc.backends.portable.routing import take
from mhc.errors import UsageError
from mhc.ops import checks
from mhc.ops.library import like, op
from mhc.ops.moe import steps
from mhc.ops.moe.passes import Passes, Settings
from mhc.ops.weight_cache import accumulated, leaf

MATRICES = slice(5, 11)  # of the op's arguments: gate_up, down, and each one's a and b


class LoRA(NamedTuple):
    """An adapter for expert matrices W [E, out, in], which then act as `W + scale * b @ a`."""

    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]
    scale: float = 1.0


def factors(name: str, adapter: LoRA | None, shape: Sequence[int], rows: Tensor) -> tuple[Any, Any]:
    """`a` and `scale * b` in the rows' dtype, once checked against the matrices' shape; or two Nones."""
    if adapter is None:
        return None, None
    (a, b, scale), (experts, out_dim, dim) = adapter, shape
    checks.floating(f"{name}.a", a)
    checks.floating(f"{name}.b", b)
    if a.ndim != 3 or a.shape[1] == 0:
        raise UsageError(f"{name}.a must be [experts, rank, in] with a rank of 1 or more, not {list(a.shape)}")
    checks.shape(f"{name}.a", a, (experts, a.shape[1], dim), rows)
    checks.shape(f"{name}.b", b, (experts, out_dim, a.shape[1]), rows)
    return a.to(rows.dtype), (b * scale).to(rows.dtype)


def _adapt(passes: Passes, out: Tensor, rows: Tensor, first: Tensor, second: Tensor, transpose: bool) -> Tensor:
    """Add the rows' product with both factors to `out`. Returns that with the first: [R, rank]."""
    counts, request = passes.plan.counts, passes.request
    low = steps.matmul(request, rows, first, counts, transpose, "none", passes.ends)
    steps.add_matmul(request, out, low, second, counts, transpose, passes.ends)
    return low


def _fake(
    x: Tensor, expert_idx: Tensor, gate_up: Tensor, gate_up_a: Tensor | None, down_a: Tensor | None, slots: int | None
) -> tuple[Tensor, ...]:
    rows = expert_idx.numel() if slots is None else slots
    low = (x.new_empty(rows, 0 if a is None else a.shape[1]) for a in (gate_up_a, down_a))
    plan = (expert_idx.new_empty(size) for size in (expert_idx.numel(), rows, gate_up.shape[0]))
    return like(x), x.new_empty(rows, gate_up.shape[1]), *low, *plan


def _matrices(given: dict[str, Any]) -> list[Any]:
    return [given[name] for name in ("gate_up", "down", "gate_up_a", "gate_up_b", "down_a", "down_b")]


def _fake_gradients(**given: Any) -> tuple[Tensor, ...]:
    def gradient(matrix: Tensor, wanted: bool) -> Tensor:
        if not wanted:
            return grad.new_empty(0)
        return matrix.new_empty(matrix.shape, dtype=steps.gradient_dtype(given["request"], grad, matrix))

    grad = given["grad"]
    return like(grad), like(given["weights"]), *map(gradient, _matrices(given), given["wanted"])


def _flops(**given: Any) -> int:
    """Each matrix is multiplied with the rows once, and once more if its gradient is wanted."""
    rows = given["weights"].numel() if given["slots"] is None else given["slots"]
    pairs = zip(_matrices(given), given.get("wanted", [False] * 6), strict=True)
    return 2 * rows * sum(m.shape[1] * m.shape[2] * (1 + wanted) for m, wanted in pairs if m is not None)


@op("lora_swiglu", _fake, flops=_flops, placeholder_in="x")
def lora_op(
    x: Tensor,
    codes: Tensor | None,
    scales: Tensor | None,
    expert_idx: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_a: Tensor | None,
    gate_up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    slots: int | None,
    quant: str,
    expert_quant: str,
    limit: float | None,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output; then, for backward, the pre-activations, each matmul's input rows times its `a`, and the plan."""
    settings = Settings(slots, quant, expert_quant, limit, request)
    passes = Passes(x, codes, scales, expert_idx, weights, gate_up, down, settings)
    rows = passes.first_operand()
    pre = passes.matmul(rows, gate_up, True)
    low_x, low_hidden = (pre.new_empty(len(pre), 0) for _ in range(2))
    if gate_up_a is not None and gate_up_b is not None:
        low_x = _adapt(passes, pre, rows if isinstance(rows, Tensor) else passes.inputs(), gate_up_a, gate_up_b, True)
    rows = steps.activator(request, pre, limit).swiglu(pre, limit)
    out = passes.matmul(rows, down, True)
    if down_a is not None and down_b is not None:
        low_hidden = _adapt(passes, out, rows, down_a, down_b, True)
    return passes.summed(out, weights), pre, low_x, low_hidden, *passes.plan


@op("lora_swiglu_backward", _fake_gradients, flops=_flops, placeholder_in="x")
def lora_backward_op(
    grad: Tensor,
    x: Tensor,
    codes: Tensor | None,
    scales: Tensor | None,
    expert_idx: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_a: Tensor | None,
    gate_up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    pre: Tensor,
    low_x: Tensor,
    low_hidden: Tensor,
    dest: Tensor,
    order: Tensor,
    counts: Tensor,
    wanted: Sequence[bool],
    slots: int | None,
    quant: str,
    expert_quant: str,
    limit: float | None,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, weights and the six matrices. That of a matrix is empty unless it is `wanted`."""
    settings = Settings(slots, quant, expert_quant, limit, request)
    passes = Passes(x, codes, scales, expert_idx, weights, gate_up, down, settings, Plan(dest, order, counts))

    def gradients(dout: Tensor, rows: Any, dlow: Any, low: Tensor, matrices: Any, wanted: Any) -> list[Tensor]:
        """Of one matmul's weight, a and b. That of b is made transposed: a thin result is faster wide than tall."""
        found = [
            steps.weight_gradient(request, *operands, matrix, counts, passes.ends) if want else grad.new_empty(0)
            for operands, matrix, want in zip(((dout, rows), (dlow, rows), (low, dout)), matrices, wanted, strict=True)
        ]
        return [*found[:2], found[2].mT if wanted[2] else found[2]]

    rows, dlow = passes.rows(grad), None
    dhidden = passes.matmul(rows, down, False)
    if down_a is not None and down_b is not None:
        dlow = _adapt(passes, dhidden, rows, down_b, down_a, False)
        low_hidden = (low_hidden * take(weights.flatten(), order)[:, None]).to(rows.dtype)  # As `hidden` is weighted.
    dpre, operand, hidden, dweights = passes.swiglu_backward(dhidden, pre)
    ddown, *second = gradients(rows, hidden, dlow, low_hidden, (down, down_a, down_b), (wanted[1], *wanted[4:]))
    del rows, dhidden, hidden  # T*k rows each, freed before the next are made.

    drows = passes.matmul(operand, gate_up, False)
    if gate_up_a is not None and gate_up_b is not None:
        dlow = _adapt(passes, drows, dpre, gate_up_b, gate_up_a, False)
    dx = passes.summed(drows, torch.ones_like(weights))
    del drows
    inputs, matrices = passes.inputs() if wanted[0] or wanted[2] else None, (gate_up, gate_up_a, gate_up_b)
    dgate_up, *first = gradients(dpre, inputs, dlow, low_x, matrices, (wanted[0], *wanted[2:4]))
    return dx, dweights.view(weights.shape), dgate_up, ddown, *first, *second  # type: ignore[return-value]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.wanted, ctx.leaves = list(ctx.needs_input_grad[MATRICES]), [leaf(matrix) for matrix in inputs[5:7]]
    tokens = inputs[:3] if ctx.wanted[0] or ctx.wanted[2] else (None,) * 3  # for gate_up's gradient, and its a's
    ctx.save_for_backward(*tokens, *inputs[3:11], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[11:]


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 16
    x, *saved = ctx.saved_tensors
    dx, dweights, *found = lora_backward_op(grad, grad if x is None else x, *saved, ctx.wanted, *ctx.settings)
    rows = zip((*ctx.leaves, *[None] * 4), found, ctx.wanted, strict=True)
    dmatrices = [accumulated(matrix, gradient) if wanted else None for matrix, gradient, wanted in rows]
    return dx, None, None, None, dweights, *dmatrices, *[None] * 5


lora_op.register_autograd(_backward, _save)
