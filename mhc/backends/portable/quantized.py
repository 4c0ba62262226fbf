"""Grouped matmuls on int8 or fp8 operands, with one scale for each row and for each column of the result.

Shapes: R rows sorted by expert, with `counts` [E]; K is the summed axis; N columns come out.
"""

import torch
from torch import Tensor

from mhc.backends.portable.experts import groups, swiglu, swiglu_backward
from mhc.backends.portable.routing import quantize, take

EXACT_TERMS = 1024  # fp32 holds a sum of this many int8 products exactly.


def quantize_rows(rows: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    """Codes [R, K] and scales [R], rounded as `dispatch` rounds them."""
    return quantize(rows, quant)


def quantize_weight(matrices: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    """Codes, in a layout of the back end's own, and scales [E, N], for `matrices` [E, K, N].

    `matrices` may be a transposed view, and may be fp32 master weights in a call whose dtype is narrower.
    """
    experts, depth, columns = matrices.shape
    codes, scales = quantize(matrices.mT.reshape(-1, depth), quant)
    return codes.view(experts, columns, depth).mT, scales.view(experts, columns)


def quantized_swiglu(pre: Tensor, limit: float | None, quant: str) -> tuple[Tensor, Tensor]:
    return quantize(swiglu(pre, limit), quant)


def slot_swiglu_backward(
    grad: Tensor, pre: Tensor, weights: Tensor, order: Tensor, limit: float | None, quant: str
) -> tuple[Tensor, ...]:
    """`swiglu_backward` with a weight, and its gradient, for each slot. `order` [R] has each row's slot, or -1.

    Unless `quant` is "none", the codes and scales of pre's gradient follow.
    """
    dpre, hidden, by_row = swiglu_backward(grad, pre, take(weights, order), limit)
    dweights = weights.new_zeros(len(weights) + 1).scatter_(0, order.long() + 1, by_row)[1:]
    return dpre, hidden, dweights, *(() if quant == "none" else quantize(dpre, quant))


def quantized_mm(
    codes: Tensor,
    scales: Tensor,
    weight_codes: Tensor,
    weight_scales: Tensor,
    counts: Tensor,
    dtype: torch.dtype,
    order: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """`(codes @ weight_codes[e]) * scales[:, None] * weight_scales[e]` for each expert's rows: [R, N] in `dtype`.

    The codes may be `dispatch`'s. As in `grouped_mm`, the results of rows past `counts.sum()` are unspecified.
    With `order` [R], the codes and scales are tokens', and row r is token `order[r] // top_k`.
    """
    if order is not None:
        codes, scales = take(codes.view(torch.int8), order // top_k).view(codes.dtype), take(scales, order // top_k)
    out = scales.new_zeros(len(codes), weight_scales.shape[1], dtype=dtype)
    for matrix, column_scales, group in zip(weight_codes, weight_scales, groups(counts), strict=True):
        if group.stop > group.start:
            out[group] = _sums(codes[group], matrix).to(scales.dtype) * scales[group, None] * column_scales
    return out


def _sums(left: Tensor, right: Tensor) -> Tensor:
    """Without VNNI or AMX, torch's int8 matmul is tens of times slower than fp32's."""
    if left.dtype != torch.int8 or len(right) <= EXACT_TERMS:
        return left.float() @ right.float()
    pieces = zip(left.split(EXACT_TERMS, dim=1), right.split(EXACT_TERMS), strict=True)
    return torch.stack([_sums(*piece).int() for piece in pieces]).sum(0, dtype=torch.int32)
