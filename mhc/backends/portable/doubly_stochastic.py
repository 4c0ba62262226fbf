"""Doubly stochastic matrices: Sinkhorn's rounds, and the permutations that `lite` mixes."""

import itertools

import torch
from torch import Tensor

# The rounds run on [i, j, token], so that sums over a row or column add long contiguous vectors.
COLUMN, ROW = 0, 1


def _axes(iters: int) -> list[int]:
    return [COLUMN] + [ROW, COLUMN] * (iters - 1)


def _tokens_last(matrices: Tensor) -> Tensor:
    return matrices.movedim(0, -1).contiguous()


def _tokens_first(matrices: Tensor) -> Tensor:
    return matrices.movedim(-1, 0).contiguous()


def sinkhorn(logits: Tensor, iters: int, eps: float) -> Tensor:
    """[T, n, n] -> [T, n, n], in fp32 or fp64."""
    matrix = _tokens_last(logits).softmax(ROW) + eps
    for axis in _axes(iters):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return _tokens_first(matrix)


def sinkhorn_backward(grad: Tensor, logits: Tensor, iters: int, eps: float) -> Tensor:
    """The logits' gradient [T, n, n]: run the rounds again, then undo them one by one."""
    start = _tokens_last(logits).softmax(ROW)
    matrix, steps = start + eps, []
    for axis in _axes(iters):
        total = matrix.sum(axis, keepdim=True) + eps
        matrix = matrix / total
        steps.append((axis, matrix, total))
    grad = _tokens_last(grad)
    for axis, matrix, total in reversed(steps):
        grad = (grad - (grad * matrix).sum(axis, keepdim=True)) / total
    return _tokens_first(softmax_backward(grad, start, ROW))


def softmax_backward(grad: Tensor, probabilities: Tensor, axis: int) -> Tensor:
    return probabilities * (grad - (grad * probabilities).sum(axis, keepdim=True))


def permutation_matrices(streams: int, like: Tensor) -> Tensor:
    """[n!, n*n], in lexicographic order, with `like`'s dtype and device."""
    orders = torch.tensor(list(itertools.permutations(range(streams))), device=like.device)
    return torch.eye(streams, dtype=like.dtype, device=like.device)[orders].flatten(1)
