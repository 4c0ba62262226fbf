"""Combine. Shapes: rows [R, D]; dest, weights [T, k]. The weights stay fp32, and there is no host sync.

`token_unpermute` and its gradient skip a slot whose row lies past the last, which is how the vendor drops tokens.
`finalize_routing` takes -1 for that, but fp32 weights only on the 950, and it has no gradient.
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
    return operator("npu_moe_token_unpermute")(*_within_reach(rows, dest.flatten()), weights)


@unless_empty
def combine_backward(grad: Tensor, rows: Tensor, dest: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    absent, dest = dest < 0, dest.flatten()
    given, index = _within_reach(rows, dest)
    drows, dweights = operator("npu_moe_token_unpermute_grad")(given, grad, index, weights.masked_fill(absent, 0))
    owner = owners(dest, len(rows))  # A row without a slot is left unwritten.
    drows = drows.masked_fill_(owner[:, None] < 0, 0) if given is rows else take(drows, owner)
    return drows, dweights.masked_fill_(absent, 0)


def _finalize(rows: Tensor, dest: Tensor, weights: Tensor) -> Tensor:
    # Mode 3 alone reads dest token by token and takes -1. It wants [experts, capacity, D] with k experts or more.
    if (missing := dest.shape[1] - len(rows)) > 0:
        rows = torch.cat([rows, rows.new_zeros(missing, rows.shape[1])])
    return operator("npu_moe_finalize_routing")(rows[:, None], None, None, None, weights, dest.flatten(), None, 3)


def _within_reach(rows: Tensor, dest: Tensor) -> tuple[Tensor, Tensor]:
    """Rows and an index [T*k] for `unpermute`, which takes no more rows than slots. Only a capacity makes more."""
    if len(rows) > len(dest):
        return take(rows, dest), torch.arange(len(dest), dtype=dest.dtype, device=dest.device)
    return rows, dest.masked_fill(dest < 0, len(rows))
