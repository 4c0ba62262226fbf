"""Causal attention within segments. Shapes are those of `portable.varlen`; grouped keys go in as they are."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc.backends.npu.vendor import operator, unless_empty

MOST_SEGMENTS = 1024  # in one call
MASK_SIDE = 2048  # This one mask stands for a segment of any length.
CAUSAL = 2  # the vendor's sparse_mode
COPIES = 8  # The operators hold each of the softmax's statistics this many times over.


@unless_empty
def varlen_attention(q: Tensor, k: Tensor, v: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    attend, outs, statistics = operator("npu_fusion_attention"), [], []
    for own, options in _pieces(q, ends):
        out, maxima, sums, *_ = attend(q[own], k[own], v[own], scale=q.shape[2] ** -0.5, **options)
        outs.append(out)
        statistics.append(torch.stack([maxima[..., 0], sums[..., 0]]))
    return _joined(outs), _joined(statistics, 1).flatten(1)


@unless_empty
def varlen_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ends: Tensor, out: Tensor, statistics: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    maxima, sums = statistics.view(2, *q.shape[:2], 1).repeat(1, 1, 1, COPIES)
    gradients, pieces = operator("npu_fusion_attention_grad"), []
    for own, options in _pieces(q, ends):
        forward = {"attention_in": out[own], "softmax_max": maxima[own], "softmax_sum": sums[own]}
        tensors = (part[own] for part in (q, k, v, grad))
        pieces.append(gradients(*tensors, scale_value=q.shape[2] ** -0.5, **forward, **options)[:3])
    dq, dk, dv = map(_joined, zip(*pieces, strict=True))
    return dq, dk, dv


def _pieces(q: Tensor, ends: Tensor) -> Iterator[tuple[slice, dict[str, Any]]]:
    """The tokens of each call, and the options that forward and backward share."""
    start, every = 0, ends.tolist()
    shared = {"head_num": q.shape[1], "input_layout": "TND", "atten_mask": _future(q.device), "sparse_mode": CAUSAL}
    for first in range(0, len(every), MOST_SEGMENTS):
        own = [end - start for end in every[first : first + MOST_SEGMENTS]]
        yield slice(start, start + own[-1]), shared | {"actual_seq_qlen": own, "actual_seq_kvlen": own}
        start += own[-1]


@functools.cache
def _future(device: torch.device) -> Tensor:
    """True where a token must not look. Without a mask, the operator ignores `sparse_mode`."""
    return torch.ones(MASK_SIDE, MASK_SIDE, dtype=torch.bool, device="cpu").triu(1).to(device)


def _joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)
