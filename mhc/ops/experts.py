"""The parts of an expert, for those who build their own: SwiGLU, and plain and grouped linear maps."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc.backends import choose, requested
from mhc.backends.interface import LARGEST_CODE, Call, compute_dtype
from mhc.errors import UsageError
from mhc.ops import checks
from mhc.ops.library import like, op
from mhc.ops.plain_linear import linear as linear
from mhc.ops.plain_linear import product_dtype as product_dtype
from mhc.ops.streams import by_token

TRAINABLE_QUANTS = ("none", *LARGEST_CODE)


class Codes(NamedTuple):
    """Quantised rows, which stand for `codes * scales[:, None]` in `dtype`."""

    codes: Tensor
    scales: Tensor
    dtype: torch.dtype


def swiglu(pre: Tensor, limit: float | None = None) -> Tensor:
    """`silu(gate) * up`: [..., 2*hidden], gate first -> [..., hidden]. `limit` caps the gate and clamps up."""
    checks.floating("pre", pre)
    if pre.ndim == 0 or pre.shape[-1] % 2 or pre.shape[-1] == 0:
        raise UsageError(f"pre must be [..., 2 * hidden], not {list(pre.shape)}")
    return swiglu_op(by_token(pre, 1), checked_limit(limit), requested()).view(*pre.shape[:-1], pre.shape[-1] // 2)


def checked_limit(limit: float | None) -> float | None:
    return None if limit is None else float(limit)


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
    return grouped_op(rows, weight.mT if stored_in_out else weight, counts.int(), not stored_in_out, quant, requested())


def for_products(x: Tensor, *weights: Tensor, quant: str = "none") -> tuple[Tensor, ...]:
    """Cast as autocast would, which skips custom ops. Weights need no copy to be quantised, or on the CPU."""
    dtype = product_dtype(x)
    if any(product_dtype(weight) != dtype for weight in weights):
        raise UsageError(f"the input is {x.dtype} but the experts are {weights[0].dtype}: cast one, or use autocast")
    return x.to(dtype), *(weight if quant != "none" or x.is_cpu else weight.to(dtype) for weight in weights)


def activator(request: str, pre: Tensor, limit: float | None) -> ModuleType:
    call = Call("swiglu", pre.device, pre.dtype, pre.shape[0], pre.shape[1] // 2, clamped=limit is not None)
    return choose(request, call)


def multiplier(request: str, rows: Tensor, weight: Tensor) -> ModuleType:
    """One back end for all three unquantised matmuls of a weight [E, out, in]."""
    experts, out_dim, dim = weight.shape
    return choose(
        request, Call("grouped_mm", rows.device, rows.dtype, len(rows), dim, experts=experts, out_dim=out_dim)
    )


def matmul(request: str, rows: Tensor | Codes, weight: Tensor, counts: Tensor, transpose: bool, quant: str) -> Tensor:
    """Sorted rows times their experts' matrices of `weight` [E, out, in], or times their transposes."""
    matrices = weight.mT if transpose else weight
    if quant == "none":
        assert isinstance(rows, Tensor)
        backend = multiplier(request, rows, weight)
        return backend.grouped_mm(rows, matrices if _casts(backend) else matrices.to(rows.dtype), counts)
    (experts, dim, out_dim), count = matrices.shape, len(rows if isinstance(rows, Tensor) else rows.scales)
    call = Call("quantized_mm", weight.device, rows.dtype, count, dim, quant=quant, experts=experts, out_dim=out_dim)
    backend = choose(request, call)
    operand = backend.quantize_rows(rows, quant) if isinstance(rows, Tensor) else rows[:2]
    return backend.quantized_mm(*operand, *backend.quantize_weight(matrices, quant), counts, rows.dtype)


def weight_gradient(request: str, left: Tensor, right: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """For each expert, `left.T @ right` over its rows, in the weight's dtype."""
    backend = multiplier(request, left, weight)
    if _casts(backend):
        return backend.grouped_mm_weight(left, right, counts, weight.dtype)
    return backend.grouped_mm_weight(left, right, counts).to(weight.dtype)


def _casts(backend: ModuleType) -> bool:
    return getattr(backend, "CASTS_WEIGHTS", False)


@op("swiglu")
def swiglu_op(pre: Tensor, limit: float | None, request: str) -> Tensor:
    return activator(request, pre, limit).swiglu(pre, limit)


@op("swiglu_backward")
def swiglu_backward_op(grad: Tensor, pre: Tensor, limit: float | None, request: str) -> Tensor:
    ones = pre.new_ones(len(pre), dtype=compute_dtype(pre.dtype))
    return activator(request, pre, limit).swiglu_backward(grad, pre, ones, limit)[0]


def _save_swiglu(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.settings = inputs[1:]


def _swiglu_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return swiglu_backward_op(grad, *ctx.saved_tensors, *ctx.settings), None, None


swiglu_op.register_fake(lambda pre, *_: pre.new_empty(pre.shape[0], pre.shape[1] // 2))
swiglu_backward_op.register_fake(lambda grad, pre, *_: like(pre)[0])
swiglu_op.register_autograd(_swiglu_backward, setup_context=_save_swiglu)


@op("grouped_mm")
def grouped_op(rows: Tensor, weight: Tensor, counts: Tensor, transpose: bool, quant: str, request: str) -> Tensor:
    on_host = counts.device.type == "cpu"
    if on_host and (counts.min() < 0 or counts.sum() > len(rows)):
        raise UsageError(f"counts {counts.tolist()} must be 0 or more, and sum to at most the {len(rows)} rows")
    out = matmul(request, rows, weight, counts, transpose, quant)
    if on_host:
        out[int(counts.sum()) :] = 0
        return out
    return out.masked_fill_(torch.arange(len(rows), device=rows.device)[:, None] >= counts.sum(), 0)


@op("grouped_mm_weight")
def grouped_weight_op(left: Tensor, right: Tensor, weight: Tensor, counts: Tensor, request: str) -> Tensor:
    return weight_gradient(request, left, right, weight, counts)


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.transpose, ctx.quant, ctx.request = inputs
    ctx.save_for_backward(*tensors)


def _grouped_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, counts = ctx.saved_tensors
    drows = dweight = None
    if ctx.needs_input_grad[0]:
        drows = grouped_op(grad, weight, counts, not ctx.transpose, ctx.quant, ctx.request)
    if ctx.needs_input_grad[1]:
        dweight = grouped_weight_op(*((grad, rows) if ctx.transpose else (rows, grad)), weight, counts, ctx.request)
    return drows, dweight, None, None, None, None


grouped_op.register_fake(
    lambda rows, weight, counts, transpose, *_: rows.new_empty(rows.shape[0], weight.shape[1 if transpose else 2])
)
grouped_weight_op.register_fake(lambda left, right, weight, *_: like(weight)[0])
grouped_op.register_autograd(_grouped_backward, setup_context=_save_grouped)
grouped_op.flops = lambda rows, weight, *_: 2 * len(rows) * weight.shape[1] * weight.shape[2]
grouped_weight_op.flops = lambda left, right, *_: 2 * left.numel() * right.shape[1]
