"""Zeroing the rows that no kernel fills, without a pass over those that one does."""

import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.tiles import ceil_div, launch, row_blocks, span, tile

STRETCH = 1 << 16  # columns that one program clears


def clear_unowned(rows: Tensor, owner: Tensor, scales: Tensor | None = None) -> None:
    """Zero each of `rows` [R, D], and of `scales` [R], whose `owner` [R] is negative."""
    (count, dim), shape = rows.shape, tile(rows.shape[1], size=4096, widest=128)
    grid = *row_blocks(count, shape), ceil_div(dim, STRETCH)
    launch(clear_kernel, grid, rows, owner, scales, count, dim, STRETCH=STRETCH, **shape)


@triton.jit(do_not_specialize=["count"])
def clear_kernel(rows, owner, scales, count, dim, STRETCH: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr):
    r, first = span(tl.program_id(0), BT)[:, None], tl.program_id(1).to(tl.int64) * STRETCH
    unowned = tl.load(owner + r, r < count, other=0) < 0
    if tl.max(unowned.to(tl.int32)) > 0:
        for start in range(0, tl.minimum(dim - first, STRETCH).to(tl.int32), BD):
            d = first + start + tl.arange(0, BD)[None, :]
            tl.store(rows + r * dim + d, 0, unowned & (d < dim))
        if scales is not None and first == 0:
            tl.store(scales + r, 0.0, unowned)
