"""QK norm and rotary positions, in one pass each way.

A program takes BT tokens through all their heads, so it loads their angles once. It holds a head as its two halves,
each padded to BD, as those are the numbers that turn together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import fetch, put
from mhc.backends.triton.tiles import TILE, launch, power_of_two, row_blocks, span
from mhc.backends.triton.tuning import Tile


def rotate_qk(
    qkv: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, heads: int, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens, packed, dim = qkv.shape
    kv_heads, shape = (packed - heads) // 2, _tile(dim)
    q, k, v = (qkv.new_empty(tokens, count, dim) for count in (heads, kv_heads, kv_heads))
    inv_rms = qkv.new_empty(tokens, 0 if q_weight is None else heads + kv_heads, dtype=torch.float32)
    tensors = qkv, cos, sin, q_weight, k_weight, q, k, v, None if q_weight is None else inv_rms
    sizes = tokens, len(cos), heads, kv_heads, dim // 2
    launch(rotate_qk_kernel, row_blocks(tokens, shape), *tensors, eps, *sizes, **shape)
    return q, k, v, inv_rms


def rotate_qk_backward(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cos: Tensor,
    sin: Tensor,
    qkv: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    inv_rms: Tensor,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (tokens, heads, dim), kv_heads = dq.shape, dk.shape[1]
    dqkv, shape = dq.new_empty(tokens, heads + 2 * kv_heads, dim), _tile(dim)
    grid = row_blocks(tokens, shape)
    shares = None if q_weight is None else inv_rms.new_empty(*grid, 2, dim)  # each program's, of the weights' gradients
    tensors = dq, dk, dv, cos, sin, qkv, q_weight, k_weight, None if q_weight is None else inv_rms, dqkv, shares
    launch(rotate_qk_backward_kernel, grid, *tensors, tokens, len(cos), heads, kv_heads, dim // 2, **shape)
    if shares is None or q_weight is None or k_weight is None:
        return dqkv, None, None
    return dqkv, shares[:, 0].sum(0).to(q_weight.dtype), shares[:, 1].sum(0).to(k_weight.dtype)


def _tile(dim: int) -> Tile:
    columns = max(power_of_two(dim // 2), 16)
    return {"BT": max(TILE // columns, 1), "BD": columns}


@triton.jit(do_not_specialize=["tokens", "length", "heads", "kv_heads"])
def rotate_qk_kernel(
    qkv, cos, sin, q_weight, k_weight, q, k, v, inv_rms, eps, tokens, length, heads, kv_heads,
    HALF: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    t, d = span(tl.program_id(0), BT)[:, None], tl.arange(0, BD)[None, :]
    c, s = _angles(cos, sin, t, d, tokens, length, HALF)
    row, normed = qkv + t * (heads + 2 * kv_heads) * 2 * HALF + d, t * (heads + kv_heads)
    _turn(row, q, q_weight, inv_rms, normed, c, s, eps, t, d, tokens, heads, HALF)
    _turn(row + heads * 2 * HALF, k, k_weight, inv_rms, normed + heads, c, s, eps, t, d, tokens, kv_heads, HALF)
    _copy(row + (heads + kv_heads) * 2 * HALF, v + t * kv_heads * 2 * HALF + d, t, d, tokens, kv_heads, HALF)


@triton.jit(do_not_specialize=["tokens", "length", "heads", "kv_heads"])
def rotate_qk_backward_kernel(
    dq, dk, dv, cos, sin, qkv, q_weight, k_weight, inv_rms, dqkv, shares, tokens, length, heads, kv_heads,
    HALF: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    t, d = span(tl.program_id(0), BT)[:, None], tl.arange(0, BD)[None, :]
    c, s = _angles(cos, sin, t, d, tokens, length, HALF)
    at, normed = t * (heads + 2 * kv_heads) * 2 * HALF + d, t * (heads + kv_heads)
    _turn_back(dq, qkv, dqkv, at, q_weight, inv_rms, normed, shares, 0, c, s, t, d, tokens, heads, HALF)
    at += heads * 2 * HALF
    _turn_back(dk, qkv, dqkv, at, k_weight, inv_rms, normed + heads, shares, 1, c, s, t, d, tokens, kv_heads, HALF)
    _copy(dv + t * kv_heads * 2 * HALF + d, dqkv + at + kv_heads * 2 * HALF, t, d, tokens, kv_heads, HALF)


@triton.jit
def _angles(cos, sin, t, d, tokens, length, HALF: tl.constexpr):
    """From the tables' second halves, where the sines have no sign."""
    at, mask = t % length * 2 * HALF + HALF + d, (t < tokens) & (d < HALF)
    return fetch(cos + at, mask), fetch(sin + at, mask)


@triton.jit
def _turn(source, out, weight, inv_rms, normed, c, s, eps, t, d, tokens, count, HALF: tl.constexpr):
    """`count` heads, of which `source` points at the first half of the first."""
    mask = (t < tokens) & (d < HALF)
    if weight is not None:
        low_weight, high_weight = fetch(weight + d, d < HALF), fetch(weight + HALF + d, d < HALF)
    for head in range(count):
        low, high = fetch(source + head * 2 * HALF, mask), fetch(source + head * 2 * HALF + HALF, mask)
        if weight is not None:
            inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
            tl.store(inv_rms + normed + head, inverse, t < tokens)
            low, high = low * inverse * low_weight, high * inverse * high_weight
        target = out + (t * count + head) * 2 * HALF + d
        put(target, low * c - high * s, mask)
        put(target + HALF, high * c + low * s, mask)


@triton.jit
def _turn_back(
    grad, qkv, dqkv, at, weight, inv_rms, normed, shares, WHICH: tl.constexpr, c, s, t, d, tokens, count,
    HALF: tl.constexpr,
):  # fmt: skip
    """`count` heads, of which the first lies `at` this offset in qkv."""
    mask = (t < tokens) & (d < HALF)
    if weight is not None:
        low_weight, high_weight = fetch(weight + d, d < HALF), fetch(weight + HALF + d, d < HALF)
        low_share, high_share = tl.zeros_like(c), tl.zeros_like(c)
    for head in range(count):
        source, own = grad + (t * count + head) * 2 * HALF + d, at + head * 2 * HALF
        first, second = fetch(source, mask), fetch(source + HALF, mask)
        dlow, dhigh = first * c + second * s, second * c - first * s
        if weight is not None:
            inverse = fetch(inv_rms + normed + head, t < tokens)
            low, high = fetch(qkv + own, mask) * inverse, fetch(qkv + own + HALF, mask) * inverse
            low_share += dlow * low
            high_share += dhigh * high
            dlow, dhigh = dlow * low_weight, dhigh * high_weight
            along = tl.sum(dlow * low + dhigh * high, 1, keep_dims=True) / (2 * HALF)
            dlow, dhigh = (dlow - low * along) * inverse, (dhigh - high * along) * inverse
        put(dqkv + own, dlow, mask)
        put(dqkv + own + HALF, dhigh, mask)
    if weight is not None:
        target = shares + (2 * tl.program_id(0).to(tl.int64) + WHICH) * 2 * HALF + d
        tl.store(target, tl.sum(low_share, 0, keep_dims=True), d < HALF)
        tl.store(target + HALF, tl.sum(high_share, 0, keep_dims=True), d < HALF)


@triton.jit
def _copy(source, target, t, d, tokens, count, HALF: tl.constexpr):
    mask = (t < tokens) & (d < HALF)
    for half in range(2 * count):
        tl.store(target + half * HALF, tl.load(source + half * HALF, mask), mask)
