"""Rounding rows and weights to int8 or fp8, with one scale a row.

The codes are the portable path's, bit for bit. So divisions are exactly rounded, no product fuses with a sum, and
fp8 is encoded with integer arithmetic, which also serves GPUs without that format (sm_80, gfx942).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.interface import CODE_DTYPES, LARGEST_CODE
from mhc.backends.triton.arithmetic import fetch, narrow
from mhc.backends.triton.tiles import ceil_div, launch, row_tiles, span
from mhc.backends.triton.tuning import Tile, tuned


def quantize_rows(rows: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    codes, scales = quantize(rows[None], quant)
    return codes[0], scales[0]


def quantize_weight(matrices: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    """The codes lie with the summed axis innermost, which is how 8-bit tensor cores take them."""
    codes, scales = quantize(matrices.mT, quant)
    return codes.mT, scales


def _tiles(dtype: torch.dtype, dim: int, transposed: bool, quant: str) -> list[Tile]:
    if transposed:  # Loads run along one axis and stores along the other, so both must be long.
        return [{"BT": 32, "BD": 64}, {"BT": 64, "BD": 64, "num_warps": 8}]
    return row_tiles(dtype, dim)


@tuned(_tiles, lambda x, quant: (x.dtype, x.shape[2], not x.is_contiguous(), quant))
def quantize(shape: Tile, x: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    """Contiguous codes [E, R, D] and scales [E, R] for x [E, R, D], which may be a transposed view."""
    (matrices, rows, dim), transposed = x.shape, not x.is_contiguous()
    codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(matrices, rows, dtype=torch.float32)
    # `rows` is a count of tokens unless x is transposed. Then it is a stride too, which Triton should specialise on.
    x, stride = (x.mT.contiguous(), rows) if transposed else (x, None)
    settings = {"QUANT": quant, "LARGEST": LARGEST_CODE[quant], "enable_fp_fusion": False, **shape}
    grid = (matrices * ceil_div(rows, shape["BT"]),)
    launch(quantize_kernel, grid, x, codes, scales, rows, dim, stride, **settings)
    return codes.view(CODE_DTYPES[quant]), scales


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    x, codes, scales, rows, dim, stride, QUANT: tl.constexpr, LARGEST: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    blocks = tl.cdiv(rows, BT)
    matrix, r = (tl.program_id(0) // blocks).to(tl.int64), span(tl.program_id(0) % blocks, BT)[:, None]
    row, peak = matrix * rows + r, tl.zeros((BT, BD), tl.int32)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, :]
        peak = tl.maximum(peak, magnitude(_entries(x, matrix, r, d, rows, dim, stride)))
    step = row_step(peak, LARGEST)
    tl.store(scales + row, step, r < rows)
    for start in range(0, dim, BD):
        d = start + tl.arange(0, BD)[None, :]
        values = quantized(_entries(x, matrix, r, d, rows, dim, stride), step, QUANT, LARGEST, tl.int8)
        tl.store(codes + row * dim + d, values, (r < rows) & (d < dim))


@triton.jit
def _entries(x, matrix, r, d, rows, dim, stride):
    if stride is None:
        values = fetch(x + (matrix * rows + r) * dim + d, (r < rows) & (d < dim))
    else:
        values = fetch(x + (matrix * dim + d) * stride + r, (r < stride) & (d < dim))
    return values


@triton.jit
def magnitude(v):
    """As integers, magnitudes keep their order and NaN is above them all. A float maximum would drop it."""
    return v.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def row_step(magnitudes, LARGEST: tl.constexpr):
    """Each row's scale: [BT, 1]."""
    return tl.div_rn(tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True), LARGEST)


@triton.jit
def quantized(v, step, QUANT: tl.constexpr, LARGEST: tl.constexpr, DTYPE: tl.constexpr):
    """Codes, as int8; or, for any other DTYPE, the values that they stand for."""
    ratio = tl.div_rn(v, step)
    ratio = tl.where(tl.abs(ratio) < float("inf"), tl.minimum(tl.maximum(ratio, -LARGEST), LARGEST), 0.0)
    if QUANT == "int8":
        level = nearest_whole(ratio)
        code = level.to(tl.int32)
    else:
        level, code = _nearest_fp8(ratio)
    return code.to(tl.int8) if DTYPE.is_int8() else narrow(level * step, DTYPE)


@triton.jit
def nearest_whole(v):
    """With ties to even: next to 1.5 * 2**23, fp32 has only whole numbers."""
    return (v + 12582912.0) - 12582912.0


@triton.jit
def _nearest_fp8(v):
    """The nearest float8_e4m3fn, with ties to even: its value and its bits. |v| is at most 448."""
    bits, size = v.to(tl.int32, bitcast=True), tl.abs(v)
    exponent = tl.maximum(bits >> 23 & 0xFF, 121)  # Biased. Below 2**-6, the spacing stays the same.
    # Next to this power of two, fp32 is spaced as fp8 is next to v. So the sum rounds v.
    anchor_bits = (exponent + 20) << 23
    anchor = anchor_bits.to(tl.float32, bitcast=True)
    moved = size + anchor
    code = ((exponent - 121) << 3) + (moved.to(tl.int32, bitcast=True) - anchor_bits)
    return (moved - anchor) * tl.where(bits < 0, -1.0, 1.0), tl.where(bits < 0, code - 128, code)
