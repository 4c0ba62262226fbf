"""Loads, stores and matmuls for kernels that compute in fp32 whatever the data's dtype."""

import triton
import triton.language as tl

# The interpreter truncates to bf16 where a GPU rounds, and cannot multiply bf16 matrices.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def fetch(pointers, mask):
    """In fp32, with 0 outside the mask."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def put(pointers, values, mask):
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def narrow(values, DTYPE: tl.constexpr):
    """Round to the nearest, with ties to even."""
    if INTERPRETED and DTYPE.is_bf16():
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(DTYPE)
    return rounded


@triton.jit
def half(values, low):
    """fp32 values as the sum of two bf16 ones, which keeps 16 bits: the high half, or where `low` the other."""
    high = narrow(values, tl.bfloat16)
    return tl.where(low, narrow(values - high.to(tl.float32), tl.bfloat16), high)


@triton.jit
def dot(a, b, total):
    """`total + a @ b` in fp32, with no operand rounded. Both are fp32, or both have 16 bits.

    Call it once an iteration on any one total: several in a row are reported to go wrong on Blackwell. So the halves
    of an fp32 operand go side by side into one matmul, and are added afterwards.
    """
    if a.dtype.is_fp32():
        total = plain_dot(a, b, total, "ieee")
    elif a.dtype == b.dtype:
        total = plain_dot(a, b, total)
    else:  # TF32 holds both fp16 and bf16 exactly.
        total = plain_dot(a.to(tl.float32), b.to(tl.float32), total)
    return total


@triton.jit
def plain_dot(a, b, total, PRECISION: tl.constexpr = None):
    """`total + a @ b`, for operands of one dtype. PRECISION is for fp32 ones."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)
