"""The parts of an expert, for those who build their own: SwiGLU, and plain and grouped linear maps."""

from typing import Any

import torch
from torch import Tensor

from mhc.backends import requested
from mhc.backends.interface import compute_dtype
from mhc.errors import UsageError
from mhc.ops import checks
from mhc.ops.library import by_token, int32, like, op
from mhc.ops.moe.steps import TRAINABLE_QUANTS, activator, for_products, matmul, weight_gradient


def swiglu(pre: Tensor, limit: float | None = None) -> Tensor:
    """`silu(gate) * up`: [..., 2*hidden], gate first -> [..., hidden]. `limit` caps the gate and clamps up."""
    checks.floating("pre", pre)
    if pre.ndim == 0 or pre.shape[-1] % 2 or pre.shape[-1] == 0:
        raise UsageError(f"pre must be [..., 2 * hidden], not {list(pre.shape)}")
    limit = None if limit is None else float(limit)
    return swiglu_op(by_token(pre, 1), limit, requested()).view(*pre.shape[:-1], pre.shape[-1] // 2)


def grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor, *, quant: str = "none") -> Tensor:
    """Each row [R, in] through its expert's weight [E, out, in] -> [R, out]; zeros past `counts.sum()` rows.

    The rows are sorted by expert, with `counts` [E] for each. `weight` may be a transposed view.
    quant: "int8" or "fp8" quantises the operands of this matmul and of the rows' gradient, as `MoE`'s `expert_quant`.
    """
    checks.one_of("quant", quant, TRAINABLE_QUANTS)
    checks.floating("rows", rows)
    checks.matrix("rows", rows, "[rows, in]")
    checks.indices("counts", counts)
    if weight.ndim != 3:
        raise UsageError(f"weight must be [experts, out, in], not {list(weight.shape)}")
    checks.shape("weight", weight, (*weight.shape[:2], rows.shape[1]), rows)
    checks.shape("counts", counts, weight.shape[:1], rows)
    rows, weight = for_products(rows, weight, quant=quant)
    stored_in_out = weight.stride(1) == 1 and weight.stride(2) != 1
    weight = weight.mT if stored_in_out else weight
    return grouped_op(rows, weight, int32(counts), not stored_in_out, quant, requested())


@op("swiglu", lambda pre: pre.new_empty(pre.shape[0], pre.shape[1] // 2))
def swiglu_op(pre: Tensor, limit: float | None, request: str) -> Tensor:
    return activator(request, pre, limit).swiglu(pre, limit)


@swiglu_op.gradients("pre")
def swiglu_backward_op(grad: Tensor, pre: Tensor, limit: float | None, request: str) -> Tensor:
    ones = pre.new_ones(len(pre), dtype=compute_dtype(pre.dtype))
    return activator(request, pre, limit).swiglu_backward(grad, pre, ones, limit)[0]


@op(
    "grouped_mm",
    lambda rows, weight, transpose: rows.new_empty(rows.shape[0], weight.shape[1 if transpose else 2]),
    flops=lambda rows, weight: 2 * len(rows) * weight.shape[1] * weight.shape[2],
)
def grouped_op(rows: Tensor, weight: Tensor, counts: Tensor, transpose: bool, quant: str, request: str) -> Tensor:
    on_host = counts.device.type == "cpu"
    if on_host and ((counts < 0).any() or counts.sum() > len(rows)):
        raise UsageError(f"counts {counts.tolist()} must be 0 or more, and sum to at most the {len(rows)} rows")
    out = matmul(request, rows, weight, counts, transpose, quant)
    if on_host:
        out[int(counts.sum()) :] = 0
        return out
    return out.masked_fill_(torch.arange(len(rows), device=rows.device)[:, None] >= counts.sum(), 0)


@op("grouped_mm_weight", lambda weight: like(weight), flops=lambda left, right: 2 * left.numel() * right.shape[1])
def grouped_weight_op(left: Tensor, right: Tensor, weight: Tensor, counts: Tensor, request: str) -> Tensor:
    return weight_gradient(request, left, right, weight, counts).to(weight.dtype)


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, counts, ctx.transpose, ctx.quant, ctx.request = inputs
    ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight, counts)


def _grouped_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, counts = ctx.saved_tensors
    drows = dweight = None
    if ctx.needs_input_grad[0]:
        drows = grouped_op(grad, weight, counts, not ctx.transpose, ctx.quant, ctx.request)
    if ctx.needs_input_grad[1]:
        dweight = grouped_weight_op(*((grad, rows) if ctx.transpose else (rows, grad)), weight, counts, ctx.request)
    return drows, dweight, None, None, None, None


grouped_op.register_autograd(_grouped_backward, _save_grouped)
