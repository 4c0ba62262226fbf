"""Combine. Shapes: rows [R, D]; dest, weights [T, k]. The weights stay fp32, and there is no host sync.

`token_unpermute` and its gradient need a row for every slot. `finalize_routing` takes the rows as they are, but
only on the 950 with fp32 weights, and it has no gradient.
"""

import torch
from torch import Tensor

from mhc.backends.npu.routing import owners
from mhc.backends.npu.vendor import operator, platform, unless_empty
from mhc.backends.portable.routing import take


@unless_empty
def combine(rows: Tensor, dest: Tensor, weights: Tensor) -> Tensor:
    weights = weights.masked_fill(dest < 0, 0)
    if platform().chip == "950":
        return _finalize(rows, dest, weights)
    return operator("npu_moe_token_unpermute")(*_one_row_a_slot(rows, dest.flatten()), weights)


@unless_empty
def combine_backward(grad: Tensor, rows: Tensor, dest: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    absent, dest = dest < 0, dest.flatten()
    padded, index = _one_row_a_slot(rows, dest)
    drows, dweights = operator("npu_moe_token_unpermute_grad")(padded, grad, index, weights.masked_fill(absent, 0))
    owner = owners(dest, len(rows))
    drows = drows.masked_fill_(owner[:, None] < 0, 0) if len(rows) == len(dest) else take(drows, owner)
    return drows, dweights.masked_fill_(absent, 0)


def _finalize(rows: Tensor, dest: Tensor, weights: Tensor) -> Tensor:
    # Mode 3 alone reads dest token by token and takes -1. It wants [experts, capacity, D] with k experts or more.
    if (missing := dest.shape[1] - len(rows)) > 0:
        rows = torch.cat([rows, rows.new_zeros(missing, rows.shape[1])])
    return operator("npu_moe_finalize_routing")(rows[:, None], None, None, None, weights, dest.flatten(), None, 3)


def _one_row_a_slot(rows: Tensor, dest: Tensor) -> tuple[Tensor, Tensor]:
    """Rows [T*k, D] and a permutation [T*k] of them, as `unpermute` needs. A slot without a row gets one of zeros."""
    if len(rows) != len(dest):
        return take(rows, dest), torch.arange(len(dest), dtype=dest.dtype, device=dest.device)
    # There are as many free rows as slots without one: pair them off in order.
    absent, free = dest < 0, owners(dest, len(rows)) < 0
    nth_free = owners(torch.where(free, free.cumsum(0) - 1, -1), len(rows))
    index = torch.where(absent, nth_free[(absent.cumsum(0) - 1).clamp(min=0)], dest)
    return rows.masked_fill(free[:, None], 0), index.int()
