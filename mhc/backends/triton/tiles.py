"""Cutting work into tiles, and launching a kernel on them.

In every kernel, N is the number of streams and NP the next power of two. A tile has BT tokens (or rows) and BD
columns. Each kernel lists a few tiles, and `tuning` picks one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.tuning import Tile

TILE = 1024  # 4 warps, each thread with 16 bytes of a half-precision row
ALIGNMENT = 16  # bytes


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << (count - 1).bit_length()


def tile(dim: int, size: int = TILE, widest: int = TILE) -> Tile:
    """BT and BD, for `size` elements from rows of width `dim`."""
    columns = min(max(power_of_two(dim), 16), widest, size)
    return {"BT": size // columns, "BD": columns}


def row_tiles(dtype: torch.dtype, dim: int, widest: int = TILE) -> list[Tile]:
    """The choices of a kernel that streams through rows of width `dim`."""
    return [
        tile(dim, TILE, widest),
        tile(dim, 2 * TILE, 2 * widest),
        tile(dim, 4 * TILE, 2 * widest) | {"num_warps": 8},
    ]


def row_sizes(rows: Tensor, *_: Any) -> tuple[Any, ...]:
    """What a tile depends on, for a function whose first argument has one entry a token: its dtype and widths."""
    return rows.dtype, *rows.shape[1:]


def row_blocks(rows: int, shape: Tile) -> tuple[int]:
    """The grid of a kernel whose programs each walk along BT whole rows."""
    return (ceil_div(rows, shape["BT"]),)


def all_tiles(rows: int, dim: int, shape: Tile) -> tuple[int]:
    """The grid of a kernel whose programs each take one tile: see `own_tile`."""
    return (ceil_div(rows, shape["BT"]) * ceil_div(dim, shape["BD"]),)


def launch(kernel: Any, grid: tuple[int, ...], /, *args: Any, **settings: Any) -> None:
    """Run on the first argument's device, which need not be the current one. An empty grid runs nothing.

    For an address off a boundary Triton would build another kernel, which is slower and has not been checked. So such
    a tensor is copied. It can only be an input, as results are new tensors.
    """
    settings.setdefault("enable_fp_fusion", True)  # Triton warns that its default will change.
    if all(grid):
        aligned = [arg.clone() if isinstance(arg, Tensor) and arg.data_ptr() % ALIGNMENT else arg for arg in args]
        with torch.cuda.device_of(args[0]):
            kernel[grid](*aligned, **settings)


@triton.jit
def span(block, SIZE: tl.constexpr):
    """The indices of a block, in int64, as offsets made from them pass 2**31."""
    return tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def own_tile(dim, BT: tl.constexpr, BD: tl.constexpr):
    """This program's rows [BT] and columns [BD]. Neighbouring programs go along a row."""
    across = tl.cdiv(dim, BD)
    return span(tl.program_id(0) // across, BT), tl.program_id(0) % across * BD + tl.arange(0, BD)


@triton.jit
def within(d, DIM: tl.constexpr, BD: tl.constexpr):
    """`d < DIM`, for the columns of a tile that starts below DIM. It costs nothing if every tile is whole."""
    return d < DIM if DIM % BD else tl.full(d.shape, True, tl.int1)
