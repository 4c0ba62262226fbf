"""Cutting work into tiles, and launching a kernel on them.

In every kernel, N is the number of streams and NP the next power of two. A tile has BT tokens (or rows) and BD
columns. Tile sizes follow from widths alone, so a token's results do not depend on the rest of its batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024  # 4 warps, each thread with 16 bytes of a half-precision row


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << (count - 1).bit_length()


def tile(dim: int, size: int = TILE, widest: int = TILE) -> dict[str, int]:
    """BT and BD, for `size` elements from rows of width `dim`."""
    columns = min(max(power_of_two(dim), 16), widest)
    return {"BT": size // columns, "BD": columns}


def row_blocks(rows: int, shape: dict[str, int]) -> tuple[int]:
    """The grid of a kernel whose programs each walk along BT whole rows."""
    return (ceil_div(rows, shape["BT"]),)


def all_tiles(rows: int, dim: int, shape: dict[str, int]) -> tuple[int]:
    """The grid of a kernel whose programs each take one tile: see `own_tile`."""
    return (ceil_div(rows, shape["BT"]) * ceil_div(dim, shape["BD"]),)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *args: Any, **settings: Any) -> None:
    """Run on `first`'s device, which need not be the current one. An empty grid runs nothing."""
    settings.setdefault("enable_fp_fusion", True)  # Triton warns that its default will change.
    if all(grid):
        with torch.cuda.device_of(first):
            kernel[grid](first, *args, **settings)


@triton.jit
def span(block, SIZE: tl.constexpr):
    """The indices of a block, in int64, as offsets made from them pass 2**31."""
    return tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def own_tile(dim, BT: tl.constexpr, BD: tl.constexpr):
    """This program's rows [BT] and columns [BD]. Neighbouring programs go along a row."""
    across = tl.cdiv(dim, BD)
    return span(tl.program_id(0) // across, BT), tl.program_id(0) % across * BD + tl.arange(0, BD)
