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
def dot(a, b, total, STREAMS: tl.constexpr):
    """`total + a @ b` in fp32, for a connection whose streams have dtype STREAMS.

    With fp32 streams this is IEEE arithmetic, not TF32. Otherwise it runs on tensor cores, and an operand that is
    not bf16 goes in as the sum of two that are. That keeps 16 bits of it, and all of an fp16 one.
    """
    if STREAMS.is_fp32():
        total = tl.dot(a, b, total, input_precision="ieee")
    else:
        a_high, b_high = narrow(a, tl.bfloat16), narrow(b, tl.bfloat16)
        if a.dtype != tl.bfloat16:
            total = plain_dot(_remainder(a, a_high), b_high, total)
        if b.dtype != tl.bfloat16:
            total = plain_dot(a_high, _remainder(b, b_high), total)
        total = plain_dot(a_high, b_high, total)
    return total


@triton.jit
def _remainder(values, high):
    return narrow(values.to(tl.float32) - high.to(tl.float32), tl.bfloat16)


@triton.jit
def plain_dot(a, b, total, PRECISION: tl.constexpr = None):
    """`total + a @ b`, for operands of one dtype. PRECISION is for fp32 ones."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)
