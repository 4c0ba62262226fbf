"""The orders in which a connection's kernels hand numbers to tensor cores, so that none moves between threads.

A thread that loads 16 bytes at a time holds 8 neighbouring columns of a tile. Hopper's tensor cores want it to hold 4
pairs of columns, 8 apart, of rows r and r + 8. A matmul does not mind the order of its rows or columns, so it is given
them in the order in which the threads already hold them. On any other GPU the results are the same, and the compiler
moves what it must.

Likewise, the two bf16 halves of an fp32 number lie 8 apart in an operand, so that one thread gets both products.
"""

import triton
import triton.language as tl

WIDTH = 32  # columns of a tile: those of the 4 threads that share a row


@triton.jit
def to_matmul(tile):
    """A tile [BT, BD] that has a warp for every 16 rows, with its rows and columns in the matmul's order."""
    axes = tl.reshape(tile, (2, tile.shape[0] // 16, 8, tile.shape[1] // 32, 4, 4, 2))
    return tl.reshape(tl.permute(axes, (1, 0, 2, 3, 5, 4, 6)), tile.shape)


@triton.jit
def tile_rows(BT: tl.constexpr):
    """The tile's row for each row of `to_matmul`'s result."""
    row = tl.arange(0, BT)
    return row // 8 % 2 * (BT // 2) + row // 16 * 8 + row % 8


@triton.jit
def tile_column(column):
    """The tile's column for this one of the matmul's."""
    return column // 32 * 32 + column // 2 % 4 * 8 + column // 8 % 4 * 2 + column % 2


@triton.jit
def in_tile_order(product):
    """A matmul's result, with its columns put back in the tile's order."""
    axes = tl.reshape(product, (product.shape[0], product.shape[1] // 32, 4, 4, 2))
    return tl.reshape(tl.permute(axes, (0, 1, 3, 2, 4)), product.shape)


@triton.jit
def side_by_side(left, right):
    """Two [M, K] -> [M, 2K]."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def sides(both):
    """[M, 2K] -> two [M, K]."""
    return tl.split(tl.permute(tl.reshape(both, (both.shape[0], 2, both.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def number_at(k, PARTS: tl.constexpr):
    """Which of an operand's fp32 numbers its entry k is part of. 8 high halves and their 8 low ones take turns."""
    return k // 16 * 8 + k % 8 if PARTS == 2 else k


@triton.jit
def low_at(k):
    """1 if entry k is a low half, else 0."""
    return k // 8 % 2


@triton.jit
def entry_of(number, low):
    """The entry that has this number's high (0) or low (1) half."""
    return number // 8 * 16 + low * 8 + number % 8


@triton.jit
def add_halves(product, PARTS: tl.constexpr):
    """[M, K * PARTS] -> [M, K], for a product whose columns are such entries."""
    if PARTS == 2:
        M: tl.constexpr = product.shape[0]
        K: tl.constexpr = product.shape[1] // 2
        high, low = tl.split(tl.permute(tl.reshape(product, (M, K // 8, 2, 8)), (0, 1, 3, 2)))
        product = tl.reshape(high + low, (M, K))
    return product
