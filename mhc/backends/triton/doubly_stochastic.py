"""Doubly stochastic matrices: Sinkhorn's rounds in registers, and the permutations that `lite` mixes.

A tile is [BT, NP, NP]: t, i and j index its three axes.
"""

import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.triton.arithmetic import fetch
from mhc.backends.triton.tiles import launch, power_of_two, row_blocks, span
from mhc.backends.triton.tuning import Tile

WARP_ENTRIES = 128


def matrix_tile(n: int, warps: int = 1, most_tokens: int = 32) -> Tile:
    """One warp's sums need no shared memory. These kernels move so few bytes that the tile is not worth tuning."""
    padded = max(power_of_two(n), 2)
    tokens = max(min(warps * WARP_ENTRIES // padded**2, most_tokens), 1)
    return {"N": n, "NP": padded, "BT": tokens, "num_warps": warps}


def sinkhorn(logits: Tensor, iters: int, eps: float) -> Tensor:
    tokens, shape, out = len(logits), matrix_tile(logits.shape[1]), logits.new_empty(logits.shape)
    launch(sinkhorn_kernel, row_blocks(tokens, shape), logits, out, tokens, iters, float(eps), **shape)
    return out


def sinkhorn_backward(grad: Tensor, logits: Tensor, iters: int, eps: float) -> Tensor:
    (tokens, n, _), out = logits.shape, logits.new_empty(logits.shape)
    shape, sums = matrix_tile(n), logits.new_empty(tokens, iters, 2, n)
    launch(
        sinkhorn_backward_kernel, row_blocks(tokens, shape), grad, logits, sums, out, tokens, iters, float(eps), **shape
    )
    return out


@triton.jit(do_not_specialize=["tokens", "iters"])
def sinkhorn_kernel(logits, out, tokens, iters, eps, N: tl.constexpr, NP: tl.constexpr, BT: tl.constexpr):
    t, i, j = matrix_axes(NP, BT)
    at, mask = (t * N + i) * N + j, (t < tokens) & (i < N) & (j < N)
    start = softmax(fetch(logits + at, mask), j < N)
    tl.store(out + at, rounds(start, None, t, i, j, tokens, iters, eps, N), mask)


@triton.jit(do_not_specialize=["tokens", "iters"])
def sinkhorn_backward_kernel(
    grad, logits, sums, out, tokens, iters, eps, N: tl.constexpr, NP: tl.constexpr, BT: tl.constexpr
):
    t, i, j = matrix_axes(NP, BT)
    at, mask = (t * N + i) * N + j, (t < tokens) & (i < N) & (j < N)
    start = softmax(fetch(logits + at, mask), j < N)
    matrix = rounds(start, sums, t, i, j, tokens, iters, eps, N)
    dstart = undo_rounds(fetch(grad + at, mask), matrix, sums, t, i, j, tokens, iters, N)
    tl.store(out + at, softmax_backward(dstart, start), mask)


@triton.jit
def matrix_axes(NP: tl.constexpr, BT: tl.constexpr):
    return span(tl.program_id(0), BT)[:, None, None], tl.arange(0, NP)[None, :, None], tl.arange(0, NP)[None, None, :]


@triton.jit
def softmax(logits, inside):
    """Over those entries of the last axis that are `inside`."""
    logits = tl.where(inside, logits, float("-inf"))
    powers = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    return powers / tl.sum(powers, 2, keep_dims=True)


@triton.jit
def softmax_backward(grad, probabilities):
    return probabilities * (grad - tl.sum(grad * probabilities, 2, keep_dims=True))


@triton.jit
def rounds(start, sums, t, i, j, tokens, iters, eps, N: tl.constexpr):
    """The matrices that follow from a softmax. If given, `sums` [T, iters, 2, N] takes each step's divisors."""
    matrix = tl.where((i < N) & (j < N), start + eps, 0.0)
    row_eps, column_eps = tl.where(i < N, eps, 1.0), tl.where(j < N, eps, 1.0)  # Padding must not become 0 / 0.
    if sums is not None:
        rows, row_mask, columns, column_mask = _divisors(sums, t, i, j, tokens, iters, N)
    for turn in range(iters):
        if turn > 0:
            row_sum = tl.sum(matrix, 2, keep_dims=True) + row_eps
            matrix /= row_sum
            if sums is not None:
                tl.store(rows + turn * 2 * N, row_sum, row_mask)
        column_sum = tl.sum(matrix, 1, keep_dims=True) + column_eps
        matrix /= column_sum
        if sums is not None:
            tl.store(columns + turn * 2 * N, column_sum, column_mask)
    return matrix


@triton.jit
def undo_rounds(grad, matrix, sums, t, i, j, tokens, iters, N: tl.constexpr):
    """The gradient of `rounds`' start. Multiplying by a step's divisors gives the matrix before it."""
    tl.debug_barrier()  # A thread may load divisors that another stored.
    rows, row_mask, columns, column_mask = _divisors(sums, t, i, j, tokens, iters, N)
    inside = (i < N) & (j < N)
    for turn in range(iters - 1, -1, -1):
        column_sum = tl.load(columns + turn * 2 * N, column_mask, other=1.0)
        grad = tl.where(inside, (grad - tl.sum(grad * matrix, 1, keep_dims=True)) / column_sum, 0.0)
        matrix *= column_sum
        if turn > 0:
            row_sum = tl.load(rows + turn * 2 * N, row_mask, other=1.0)
            grad = (grad - tl.sum(grad * matrix, 2, keep_dims=True)) / row_sum
            matrix *= row_sum
    return grad


@triton.jit
def _divisors(sums, t, i, j, tokens, iters, N: tl.constexpr):
    """Where the first round's row sums and column sums lie, each with its mask."""
    first = sums + t * iters * 2 * N
    return first + i, (t < tokens) & (i < N), first + N + j, (t < tokens) & (j < N)


@triton.jit
def permuted(rank, ROW: tl.constexpr, N: tl.constexpr):
    """Entry ROW of the permutation that has this lexicographic rank, from the rank's factorial digits."""
    entry = rank
    for base in tl.static_range(1, N + 1):
        digit = rank % base  # that of entry N - base
        rank = rank // base
        if N - base == ROW:
            entry = digit
        elif N - base < ROW:
            entry += (entry >= digit).to(tl.int32)
    return entry
