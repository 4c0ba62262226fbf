"""SwiGLU and the grouped matmuls, with the gradients that the vendor leaves to its callers.

Shapes are those of `portable.experts`.
"""

from typing import Any

import torch
from torch import Tensor

from mhc.backends.npu.vendor import operator, unless_empty

BY_ROWS, BY_INNER_AXIS = 0, 2  # the vendor's group_type


@unless_empty
def swiglu(pre: Tensor, limit: float | None) -> Tensor:
    return operator("npu_swiglu")(pre, -1)


@unless_empty
def swiglu_backward(grad: Tensor, pre: Tensor, weights: Tensor, limit: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each pass is in pre's dtype, but for one product, which fp16 could not hold under a loss scale."""
    hidden, weights = swiglu(pre, limit), weights.to(pre.dtype)[:, None]
    product = grad * (hidden.float() if pre.dtype == torch.float16 else hidden)
    dpre = operator("npu_swiglu_backward")(grad * weights, pre, -1)
    return dpre, hidden.mul_(weights), product.sum(-1, dtype=torch.float32)


def grouped(left: Tensor, right: Tensor, ends: Tensor, group_type: int, **quantization: Any) -> Tensor:
    """`ends`, int64, must finish at the number of rows, so somebody has to take the rows that are nobody's."""
    return operator("npu_grouped_matmul")(
        [left], [right], group_list=ends, split_item=2, group_type=group_type, group_list_type=0, **quantization
    )[0]


def group_ends(counts: Tensor, rows: int) -> Tensor:
    """Where each of these groups ends, and then one more that has the remaining rows."""
    ends = counts.cumsum(0, dtype=torch.int32)  # A2 and A3 would sum int64 on their auxiliary CPU.
    return torch.cat([ends, ends.new_full((1,), rows)]).long()


@unless_empty
def grouped_mm(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    """The last expert also multiplies the rows that are nobody's; their results are unspecified anyway."""
    return grouped(rows, matrices, group_ends(counts[:-1], len(rows)), BY_ROWS)


@unless_empty
def grouped_mm_weight(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    """A spare group takes the rows that are nobody's, and is cut off. The kernel zeroes an empty group."""
    return grouped(left.T, right, group_ends(counts, len(left)), BY_INNER_AXIS)[:-1]
