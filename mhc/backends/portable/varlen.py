"""Causal attention within each segment of one long row. This states what a kernel computes: without one, a model
calls torch's attention instead.

Shapes: q [T, heads, head_dim]; k, v [T, kv_heads, head_dim]. `ends` [segments] is int32 and on the host: where each
segment ends. None is empty, and the last ends at T.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mhc.backends.interface import compute_dtype


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The result, like q, and for backward the softmax's maxima and sums: fp32 [2, T * heads], in any order."""
    out, statistics = torch.empty_like(q), q.new_empty(2, *q.shape[:2], dtype=compute_dtype(q.dtype))
    for own, scores, _, _, values in _segments(q, k, v, ends):
        out[own] = _by_token(scores.softmax(-1) @ values)
        highest = scores.amax(-1, keepdim=True)
        sums = (scores - highest).exp().sum(-1, keepdim=True)
        statistics[:, own] = _by_token(torch.cat([highest, sums], -1)).permute(2, 0, 1)
    return out, statistics.flatten(1)


def varlen_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ends: Tensor, out: Tensor, statistics: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    for own, scores, queries, keys, values in _segments(q, k, v, ends):
        shares, dout = scores.softmax(-1), _by_group(grad[own], k.shape[1])
        dshares = dout @ values.mT
        dscores = shares * (dshares - (shares * dshares).sum(-1, keepdim=True)) / math.sqrt(q.shape[2])
        dq[own] = _by_token(dscores @ keys)
        dk[own] = _by_token((dscores.mT @ queries).sum(1, keepdim=True))
        dv[own] = _by_token((shares.mT @ dout).sum(1, keepdim=True))
    return dq, dk, dv


def _segments(q: Tensor, k: Tensor, v: Tensor, ends: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """Each one's tokens and masked scores, then its q, k and v by group."""
    for start, end in itertools.pairwise([0, *ends.tolist()]):
        queries, keys, values = (_by_group(part[start:end], k.shape[1]) for part in (q, k, v))
        future = queries.new_full((end - start, end - start), -math.inf).triu(1)
        yield slice(start, end), queries @ keys.mT / math.sqrt(q.shape[2]) + future, queries, keys, values


def _by_group(x: Tensor, kv_heads: int) -> Tensor:
    """[T, heads, width] -> [kv_heads, heads / kv_heads, T, width], in fp32."""
    return x.to(compute_dtype(x.dtype)).transpose(0, 1).unflatten(0, (kv_heads, -1))


def _by_token(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)
