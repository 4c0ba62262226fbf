"""Matmuls over rows sorted by expert. Each program finds its rows from the counts, so nothing syncs with the host.

A tile has BM rows and BN columns of the result, and sums BK terms at a time. Nothing has checked the counts: a negative
one counts as 0, and no group runs past the last row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import fetch, plain_dot, put
from mhc.backends.triton.tiles import ceil_div, launch, power_of_two
from mhc.backends.triton.tuning import Tile, tuned

GROUPS = tl.constexpr(128)  # counts that a program reads at once


def capability(device: torch.device) -> tuple[int, int]:
    """An NVIDIA GPU's compute capability, and (0, 0) for any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def _tiles(dtype: torch.dtype, rows: int, columns: int, terms: int, *_: object) -> list[Tile]:
    """Only the first fits every GPU. NVIDIA's 8-bit instructions take 32 terms at least."""
    depth = 128 // dtype.itemsize
    if columns % 16 or terms % 16 or rows % 16:  # Loads are not vectorised, and a large tile's addresses would spill.
        shapes = [(64, 64, 32, 8), (128, 64, 32, 8)]
    elif dtype == torch.float32:
        shapes = [(64, 64, depth, 4), (128, 64, depth, 8), (128, 128, depth, 8)]
    else:
        shapes = [(64, 128, depth, 8 // dtype.itemsize), (128, 128, depth, 8), (128, 256, depth, 8)]

    def fitted(most: int, size: int) -> int:
        return min(most, max(power_of_two(size), 32))

    return [
        {"BM": fitted(m, rows), "BN": fitted(n, columns), "BK": fitted(k, terms), "num_warps": warps}
        for m, n, k, warps in shapes
    ]


def _precision(rows: Tensor) -> str | None:
    """fp32 matmuls follow torch's own setting."""
    if rows.dtype != torch.float32:
        return None
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" and not torch.version.hip else "ieee"


@tuned(_tiles, lambda rows, matrices, *_: (rows.dtype, 128, *matrices.mT.shape[1:], matrices.is_contiguous()))
def grouped_matmul(
    shape: Tile,
    rows: Tensor,
    matrices: Tensor,
    counts: Tensor,
    dtype: torch.dtype,
    scales: tuple[Tensor, Tensor] | None = None,
    order: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """rows [R, K] times matrices [E, K, N], contiguous or transposed: [R, N] in `dtype`, with 0 in rows of no expert.

    int8 and fp8 operands come with scales [R] and [E, N]. With `order` [R], `rows` and their scales are tokens',
    and row r is read from token `order[r] // top_k`.
    """
    (experts, depth, width), transposed = matrices.shape, not matrices.is_contiguous()
    count = len(rows if order is None else order)
    matrices, fp8 = matrices.mT.contiguous() if transposed else matrices, rows.dtype == torch.float8_e4m3fn
    decode = fp8 and capability(rows.device) < (8, 9)
    operands = (rows.view(torch.uint8), matrices.view(torch.uint8)) if decode else (rows, matrices)
    out = rows.new_empty(count, width, dtype=dtype)
    # Every group, and the rows left over, may end in a part-filled tile.
    grid = ((count // shape["BM"] + min(experts + 1, count)) * ceil_div(width, shape["BN"]),)
    tensors = *operands, counts, order, *(scales or (None, None)), out
    settings = {"TRANSPOSED": transposed, "PRECISION": _precision(rows), **shape}
    launch(grouped_matmul_kernel, grid, *tensors, count, experts, top_k, depth, width, **settings)
    return out


@tuned(_tiles, lambda left, right, _: (left.dtype, left.shape[1], right.shape[1], 128))
def grouped_outer(shape: Tile, left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    """For each expert, `left.T @ right` over its rows: [R, M], [R, N] -> [E, M, N]."""
    (count, height), width = left.shape, right.shape[1]
    out = left.new_empty(len(counts), height, width)
    grid = (len(counts) * ceil_div(height, shape["BM"]) * ceil_div(width, shape["BN"]),)
    settings = {"PRECISION": _precision(left), **shape}
    launch(grouped_outer_kernel, grid, left, right, counts, out, count, height, width, **settings)
    return out


@triton.jit(do_not_specialize=["count", "experts", "top_k"])
def grouped_matmul_kernel(
    rows,
    matrices,
    counts,
    order,
    row_scales,
    column_scales,
    out,
    count,
    experts,
    top_k,
    depth,
    width,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    across = tl.cdiv(width, BN)
    expert, first, end = _find_rows(counts, tl.program_id(0) // across, count, experts, BM)
    if first < end:
        r, c = first + tl.arange(0, BM)[:, None], tl.program_id(0) % across * BN + tl.arange(0, BN)[None, :]
        k, owned = tl.arange(0, BK), expert < experts
        source = r
        if order is not None:
            source = (tl.load(order + r, (r < end) & owned, other=0) // top_k).to(tl.int64)
        left, right = rows + source * depth + k[None, :], matrices + expert * depth * width
        if TRANSPOSED:
            right += c.to(tl.int64) * depth + k[:, None]
        else:
            right += k[:, None] * width + c
        total = tl.zeros((BM, BN), tl.int32 if rows.dtype.element_ty.is_int8() else tl.float32)
        for start in range(0, tl.where(owned, depth, 0), BK):
            a = tl.load(left, (r < end) & (start + k[None, :] < depth), other=0.0)
            b = tl.load(right, (start + k[:, None] < depth) & (c < width), other=0.0)
            total = _accumulate(a, b, total, PRECISION, BK)
            left += BK
            right += BK if TRANSPOSED else BK * width
        result = total.to(tl.float32)
        if row_scales is not None:
            result *= fetch(row_scales + source, (r < end) & owned)
            result *= fetch(column_scales + expert * width + c, (c < width) & owned)
        put(out + r * width + c, result, (r < end) & (c < width))


@triton.jit(do_not_specialize=["count"])
def grouped_outer_kernel(
    left,
    right,
    counts,
    out,
    count,
    height,
    width,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    down, across = tl.cdiv(height, BM), tl.cdiv(width, BN)
    expert, place = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    m, n = place // across * BM + tl.arange(0, BM)[:, None], place % across * BN + tl.arange(0, BN)[None, :]
    first = tl.zeros((), tl.int64)
    for start in range(0, expert, GROUPS):
        first += tl.sum(_sizes(counts, start, expert))
    size = tl.minimum(tl.load(counts + expert), tl.maximum(count - first, 0)).to(tl.int32)
    k, total = tl.arange(0, BK), tl.zeros((BM, BN), tl.float32)
    left, right = left + (first + k[None, :]) * height + m, right + (first + k[:, None]) * width + n
    for start in range(0, size, BK):
        a = tl.load(left, (m < height) & (start + k[None, :] < size), other=0.0)
        b = tl.load(right, (start + k[:, None] < size) & (n < width), other=0.0)
        total = plain_dot(a, b, total, PRECISION)
        left += BK * height
        right += BK * width
    put(out + (expert.to(tl.int64) * height + m) * width + n, total, (m < height) & (n < width))


@triton.jit
def _sizes(counts, start, stop):
    e = start + tl.arange(0, GROUPS)
    return tl.maximum(tl.load(counts + e, e < stop, other=0), 0).to(tl.int64)


@triton.jit
def _find_rows(counts, tile, count, experts, BM: tl.constexpr):
    """A row tile's expert, its first row, and the end of its group. Rows left over have expert `experts`."""
    expert, tiles_seen = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    tiles_before, rows_before = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for start in range(0, experts, GROUPS):
        sizes = _sizes(counts, start, experts)
        tiles = (sizes + (BM - 1)) // BM
        before = (tiles_seen + tl.cumsum(tiles, 0) <= tile) & (start + tl.arange(0, GROUPS) < experts)
        expert += tl.sum(before.to(tl.int64))
        tiles_before += tl.sum(tl.where(before, tiles, 0))
        rows_before += tl.sum(tl.where(before, sizes, 0))
        tiles_seen += tl.sum(tiles)
    size = tl.load(counts + expert, expert < experts, other=count)
    return expert, rows_before + (tile - tiles_before) * BM, tl.minimum(rows_before + size, count)


@triton.jit
def _accumulate(a, b, total, PRECISION: tl.constexpr, BK: tl.constexpr):
    if a.dtype.is_int8():
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif a.dtype.is_uint8():
        total = tl.dot(_fp8_as_fp16(a), _fp8_as_fp16(b), total)
    elif a.dtype.is_fp8():  # sm_90 sums fp8 products in fewer bits, so each tile's sum is added in fp32.
        total = tl.dot(a, b, total, max_num_imprecise_acc=BK)
    else:
        total = plain_dot(a, b, total, PRECISION)
    return total


@triton.jit
def _fp8_as_fp16(codes):
    """For GPUs without e4m3. Its bits, moved to their places in an fp16, stand for exactly 1/256 of its value."""
    bits = codes.to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
