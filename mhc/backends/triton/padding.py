"""Zeroing the rows that no kernel fills, without a pass over those that one does."""

import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.tiles import ceil_div, launch, row_blocks, span, tile

STRETCH = 1 << 16  # columns that one program clears
SHARE = tl.constexpr(16)  # rows that `clear_share` looks at together


def clear_unowned(rows: Tensor, owner: Tensor, least: int = 0) -> None:
    """Zero each of `rows` [R, D] whose `owner` [R] is below `least`."""
    (count, dim), shape = rows.shape, tile(rows.shape[1], size=4096, widest=128)
    grid = *row_blocks(count, shape), ceil_div(dim, STRETCH)
    launch(clear_kernel, grid, rows, owner, least, count, dim, STRETCH=STRETCH, **shape)


@triton.jit(do_not_specialize=["least", "count"])
def clear_kernel(rows, owner, least, count, dim, STRETCH: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr):
    r, first = span(tl.program_id(0), BT)[:, None], tl.program_id(1).to(tl.int64) * STRETCH
    unowned = tl.load(owner + r, r < count, other=least) < least
    if tl.max(unowned.to(tl.int32)) > 0:
        for start in range(0, tl.minimum(dim - first, STRETCH).to(tl.int32), BD):
            d = first + start + tl.arange(0, BD)[None, :]
            tl.store(rows + r * dim + d, 0, unowned & (d < dim))


@triton.jit
def clear_share(rows, scales, owner, count, dim):
    """Within a kernel that fills the rest: this program's share of the rows, and scales, whose owner is negative."""
    for block in range(tl.program_id(0), tl.cdiv(count, SHARE), tl.num_programs(0)):
        r = span(block, SHARE)[:, None]
        unowned = tl.load(owner + r, r < count, other=0) < 0
        if tl.max(unowned.to(tl.int32)) > 0:
            for start in range(0, dim, 128):
                d = start + tl.arange(0, 128)[None, :]
                tl.store(rows + r * dim + d, 0, unowned & (d < dim))
            if scales is not None:
                tl.store(scales + r, 0.0, unowned)
