"""The experts' matmuls, with no host sync: torch's grouped matmul where it has none, and our kernels elsewhere."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mhc.backends.triton import matmul
from mhc.backends.triton.padding import clear_unowned
from mhc.backends.triton.tiles import ALIGNMENT


def grouped_mm(rows: Tensor, matrices: Tensor, counts: Tensor, ends: Tensor | None = None) -> Tensor:
    """`ends` is the running sum of counts that are known to be right, for several matmuls to share."""
    if not len(rows):
        return rows.new_empty(0, matrices.shape[2])
    if not _torch_takes(rows, *matrices.shape[1:]):
        return matmul.grouped_matmul(rows, matrices, counts, rows.dtype)
    right = _aligned(matrices) if matrices.is_contiguous() else _aligned(matrices.mT).mT
    return F.grouped_mm(_aligned(rows), right, offs=_ends(counts, rows) if ends is None else ends).contiguous()


def grouped_mm_weight(left: Tensor, right: Tensor, counts: Tensor, ends: Tensor | None = None) -> Tensor:
    if not len(left):
        return left.new_zeros(len(counts), left.shape[1], right.shape[1])
    if not _torch_takes(left, left.shape[1], right.shape[1]):
        return matmul.grouped_outer(left, right, counts)
    ends = _ends(counts, left) if ends is None else ends
    product = F.grouped_mm(_aligned(left).T, _aligned(right), offs=ends).contiguous()
    clear_unowned(product.flatten(1), counts, 1)  # torch does not promise to write an empty group's matrix.
    return product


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
    return matmul.grouped_matmul(codes, weight_codes, counts, dtype, (scales, weight_scales), order, top_k)


def _torch_takes(rows: Tensor, *widths: int) -> bool:
    """In any other dtype, or on any other GPU, torch reads the counts on the host."""
    aligned = all(width * rows.element_size() % ALIGNMENT == 0 for width in widths)
    return rows.dtype == torch.bfloat16 and aligned and matmul.capability(rows.device)[0] in (9, 10)


def _ends(counts: Tensor, rows: Tensor) -> Tensor:
    """No group runs past the rows, though nothing has checked the counts."""
    return counts.cumsum(0, dtype=torch.int32).clamp_(0, len(rows))


def _aligned(tensor: Tensor) -> Tensor:
    """The same values, contiguous and on a boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor.flatten().view(tensor.shape)  # An axis of size 1 may have come with any stride.
    return tensor.new_empty(tensor.shape).copy_(tensor)
