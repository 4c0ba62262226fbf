"""The steps of an MoE call, each on the back end that suits it. They only compute; the ops above them own autograd.

Shapes: tokens x [T, dim]; expert_idx, weights [T, k]; rows [R, dim], sorted by expert; an expert's weight [E, out, in].
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from mhc.backends import choose, requested
from mhc.backends.choice import BY_DEVICE, module
from mhc.backends.interface import HALF, LARGEST_CODE, Bins, Call
from mhc.errors import UsageError
from mhc.ops.library import product_dtype
from mhc.ops.weight_cache import caching, cast, derived

TRAINABLE_QUANTS = ("none", *LARGEST_CODE)


class Codes(NamedTuple):
    """Quantised rows, which stand for `codes * scales[:, None]` in `dtype`.

    With `order` they are tokens that the matmul will gather: row r is token `order[r] // top_k`.
    """

    codes: Tensor
    scales: Tensor
    dtype: torch.dtype
    order: Tensor | None = None
    top_k: int = 0


def for_products(x: Tensor, *weights: Tensor, quant: str = "none") -> tuple[Tensor, ...]:
    """Cast as autocast would, which skips custom ops. Weights need no copy to be quantised, or on the CPU.

    Frozen 16-bit weights may also meet fp32 rows. They are widened as they are used, so that no copy is kept.
    """
    dtype, copied = product_dtype(x), quant == "none" and not casts_in_place(requested(), x)
    if torch.compiler.is_compiling() and caching():
        copied = False  # Compiled code may overwrite what it is given, so the shared copy stays within `matmul`.

    def prepared(weight: Tensor) -> Tensor:
        if dtype == torch.float32 and weight.dtype in HALF and not weight.requires_grad:
            return weight
        if product_dtype(weight) != dtype:
            raise UsageError(f"the input is {x.dtype} but the experts are {weight.dtype}: cast one, or use autocast")
        return cast(weight, dtype) if copied else weight

    return x.to(dtype), *map(prepared, weights)


def casts_in_place(request: str, rows: Tensor) -> bool:
    """Whether matmuls cast each expert's matrix, and widen its gradient, while that is in cache."""
    return rows.is_cpu and request != "triton"


def fuses(request: str, device: torch.device) -> bool:
    """Whether the back end that is asked for has `FUSES_EXPERTS`. The portable one, its fallback, has the functions."""
    return _fuses(module(BY_DEVICE.get(device.type, "portable") if request == "auto" else request))


def dispatcher(request: str, x: Tensor, top_k: int, bins: Bins, quant: str, smoothed: bool = False) -> ModuleType:
    (t, dim), bins = x.shape, Bins(*bins[:4])  # How many slots are kept has no bearing on the choice.
    call = Call("dispatch", x.device, x.dtype, t, dim, top_k=top_k, quant=quant, smoothed=smoothed, bins=bins)
    return choose(request, call)


def combiner(request: str, rows: Tensor, dest: Tensor) -> ModuleType:
    return choose(request, Call("combine", rows.device, rows.dtype, dest.shape[0], rows.shape[1], top_k=dest.shape[1]))


def activator(request: str, pre: Tensor, limit: float | None, quant: str = "none") -> ModuleType:
    rows, hidden = pre.shape[0], pre.shape[1] // 2
    return choose(request, Call("swiglu", pre.device, pre.dtype, rows, hidden, quant=quant, clamped=limit is not None))


def multiplier(request: str, rows: Tensor, weight: Tensor) -> ModuleType:
    """One back end for all three unquantised matmuls of a weight [E, out, in]."""
    experts, out_dim, dim = weight.shape
    return choose(
        request, Call("grouped_mm", rows.device, rows.dtype, len(rows), dim, experts=experts, out_dim=out_dim)
    )


def quantizer(request: str, rows: Tensor | Codes, matrices: Tensor, quant: str) -> ModuleType:
    """For a quantised matmul with `matrices` [E, K, N]."""
    (experts, dim, out_dim), count = matrices.shape, len(rows if isinstance(rows, Tensor) else rows.scales)
    call = Call("quantized_mm", matrices.device, rows.dtype, count, dim, quant=quant, experts=experts, out_dim=out_dim)
    return choose(request, call)


def matmul(
    request: str,
    rows: Tensor | Codes,
    weight: Tensor,
    counts: Tensor,
    transpose: bool,
    quant: str,
    ends: Tensor | None = None,
) -> Tensor:
    """Sorted rows times their experts' matrices of `weight` [E, out, in], or times their transposes.

    ends: the running sum of the counts, in int32, if they are known to be right.
    """
    matrices = weight.mT if transpose else weight
    if quant == "none":
        assert isinstance(rows, Tensor)
        backend = multiplier(request, rows, weight)
        if not _casts(backend) and weight.dtype != rows.dtype:
            widens = weight.dtype.itemsize < rows.dtype.itemsize  # To keep that copy would triple the weights' memory.
            copy = weight.to(rows.dtype) if widens else derived(weight, rows.dtype, lambda: weight.to(rows.dtype))
            matrices = copy.mT if transpose else copy
        return backend.grouped_mm(rows, matrices, counts, *[ends] * _fuses(backend))
    backend = quantizer(request, rows, matrices, quant)
    operand = backend.quantize_rows(rows, quant) if isinstance(rows, Tensor) else rows[:2]
    gather = () if isinstance(rows, Tensor) or rows.order is None else (rows.order, rows.top_k)
    quantized = derived(matrices, (backend, quant), lambda: backend.quantize_weight(matrices, quant))
    return backend.quantized_mm(*operand, *quantized, counts, rows.dtype, *gather)


def add_matmul(
    request: str, out: Tensor, rows: Tensor, weight: Tensor, counts: Tensor, transpose: bool, ends: Tensor | None
) -> None:
    """Add an unquantised `matmul` to `out`."""
    backend = multiplier(request, rows, weight)
    if hasattr(backend, "add_grouped_mm"):
        backend.add_grouped_mm(out, rows, weight.mT if transpose else weight, counts)
    else:
        out.add_(matmul(request, rows, weight, counts, transpose, "none", ends))


def weight_gradient(
    request: str, left: Tensor, right: Tensor, weight: Tensor, counts: Tensor, ends: Tensor | None = None
) -> Tensor:
    """For each expert, `left.T @ right` over its rows, in `gradient_dtype`."""
    backend, dtype = multiplier(request, left, weight), gradient_dtype(request, left, weight)
    if _casts(backend):
        return backend.grouped_mm_weight(left, right, counts, dtype)
    return backend.grouped_mm_weight(left, right, counts, *[ends] * _fuses(backend)).to(dtype)


def gradient_dtype(request: str, rows: Tensor, weight: Tensor) -> torch.dtype:
    """On an accelerator a weight's gradient stays narrow until it is added to the others."""
    return weight.dtype if casts_in_place(request, rows) else rows.dtype


def _casts(backend: ModuleType) -> bool:
    return getattr(backend, "CASTS_WEIGHTS", False)


def _fuses(backend: ModuleType) -> bool:
    return getattr(backend, "FUSES_EXPERTS", False)
