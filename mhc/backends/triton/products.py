"""The experts' matrix products, by torch's grouped product. In bf16 on sm_90 it reads the counts on the device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mhc.backends.triton.padding import clear_unowned

ALIGNMENT = 16  # bytes, of every address and stride that the grouped product takes


def grouped_mm(rows: Tensor, matrices: Tensor, counts: Tensor, out: Tensor | None = None) -> Tensor:
    if not len(rows):
        return _result(rows.new_empty(0, matrices.shape[2]), out)
    right = _aligned(matrices) if matrices.is_contiguous() else _aligned(matrices.mT).mT
    return _result(F.grouped_mm(_aligned(rows), right, offs=_ends(counts, rows)), out)


def grouped_mm_weight(left: Tensor, right: Tensor, counts: Tensor, out: Tensor | None = None) -> Tensor:
    if not len(left):
        return _result(left.new_zeros(len(counts), left.shape[1], right.shape[1]), out)
    product = F.grouped_mm(_aligned(left).T, _aligned(right), offs=_ends(counts, left)).contiguous()
    clear_unowned(product.flatten(1), counts - 1)  # torch does not promise to write an empty group's matrix.
    return _result(product, out)


def _ends(counts: Tensor, rows: Tensor) -> Tensor:
    """No group runs past the rows, though nothing has checked the counts."""
    return counts.cumsum(0, dtype=torch.int32).clamp_(0, len(rows))


def _aligned(tensor: Tensor) -> Tensor:
    """The same values, copied if need be so that each row starts on a boundary."""
    width = tensor.shape[-1]
    slack = -width % (ALIGNMENT // tensor.element_size())
    if not slack and tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor.flatten().view(tensor.shape)  # An axis of size 1 may have come with any stride.
    return tensor.new_empty(*tensor.shape[:-1], width + slack)[..., :width].copy_(tensor)


def _result(product: Tensor, out: Tensor | None) -> Tensor:
    return product.contiguous() if out is None else out.copy_(product)
