"""The steps of an MoE call, each on the back end that suits it. They only compute; the ops above them own autograd.

Shapes: tokens x [T, dim]; expert_idx, weights [T, k]; rows [R, dim], sorted by expert; an expert's weight [E, out, in].
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from mhc.backends import choose
from mhc.backends.interface import LARGEST_CODE, Bins, Call
from mhc.errors import UsageError
from mhc.ops.library import op, product_dtype
from mhc.ops.weight_cache import derived

TRAINABLE_QUANTS = ("none", *LARGEST_CODE)


class Codes(NamedTuple):
    """Quantised rows, which stand for `codes * scales[:, None]` in `dtype`."""

    codes: Tensor
    scales: Tensor
    dtype: torch.dtype


@op("top_k", lambda scores, k: scores.new_empty(scores.shape[0], k, dtype=torch.int64))
def top_k_op(scores: Tensor, k: int, request: str) -> Tensor:
    call = Call("top_k", scores.device, scores.dtype, len(scores), scores.shape[1], top_k=k)
    return choose(request, call).top_k(scores, k)


def for_products(x: Tensor, *weights: Tensor, quant: str = "none") -> tuple[Tensor, ...]:
    """Cast as autocast would, which skips custom ops. Weights need no copy to be quantised, or on the CPU."""
    dtype = product_dtype(x)
    if any(product_dtype(weight) != dtype for weight in weights):
        raise UsageError(f"the input is {x.dtype} but the experts are {weights[0].dtype}: cast one, or use autocast")
    return x.to(dtype), *(weight if quant != "none" or x.is_cpu else weight.to(dtype) for weight in weights)


def dispatcher(request: str, x: Tensor, top_k: int, bins: Bins, quant: str, smoothed: bool = False) -> ModuleType:
    (t, dim), bins = x.shape, Bins(*bins[:4])  # How many slots are kept has no bearing on the choice.
    call = Call("dispatch", x.device, x.dtype, t, dim, top_k=top_k, quant=quant, smoothed=smoothed, bins=bins)
    return choose(request, call)


def combiner(request: str, rows: Tensor, dest: Tensor) -> ModuleType:
    return choose(request, Call("combine", rows.device, rows.dtype, dest.shape[0], rows.shape[1], top_k=dest.shape[1]))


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
        if not _casts(backend) and weight.dtype != rows.dtype:
            cast = derived(weight, rows.dtype, lambda: weight.to(rows.dtype))
            matrices = cast.mT if transpose else cast
        return backend.grouped_mm(rows, matrices, counts)
    (experts, dim, out_dim), count = matrices.shape, len(rows if isinstance(rows, Tensor) else rows.scales)
    call = Call("quantized_mm", weight.device, rows.dtype, count, dim, quant=quant, experts=experts, out_dim=out_dim)
    backend = choose(request, call)
    operand = backend.quantize_rows(rows, quant) if isinstance(rows, Tensor) else rows[:2]
    quantized = derived(matrices, (backend, quant), lambda: backend.quantize_weight(matrices, quant))
    return backend.quantized_mm(*operand, *quantized, counts, rows.dtype)


def weight_gradient(request: str, left: Tensor, right: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """For each expert, `left.T @ right` over its rows, in the weight's dtype."""
    backend = multiplier(request, left, weight)
    if _casts(backend):
        return backend.grouped_mm_weight(left, right, counts, weight.dtype)
    return backend.grouped_mm_weight(left, right, counts).to(weight.dtype)


def _casts(backend: ModuleType) -> bool:
    return getattr(backend, "CASTS_WEIGHTS", False)
