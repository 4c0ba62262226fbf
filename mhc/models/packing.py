"""Causal attention in rows that hold padding, or several documents.

Both become segments, and a token attends only within its own. A document's padding is a segment apart, so every
token has something to attend to, and no real token sees padding.

Shapes: q [B, heads, T, head_dim]; k, v [B, kv_heads, L, head_dim], where L is T plus the cache's length.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mhc.backends.portable.routing import sort_ids
from mhc.errors import UsageError
from mhc.ops import checks

# Up to this length, one call with a mask costs less than a call for each segment.
LONGEST_MASKED = 256


class Packing(NamedTuple):
    segments: Tensor  # [B, L]: equal where tokens may see each other
    # With the batch as one row of B * L tokens:
    order: Tensor | None = None  # what makes each segment contiguous; None if they are already
    bounds: Tensor | None = None  # int32 [segments + 1]: where each then starts, and the last ends
    lengths: Tensor | None = None  # [segments], on the host


@dataclass(frozen=True)
class Visibility:
    """Which earlier tokens a token sees. Each field is a limit, or None; with none, attention is plainly causal.

    `mask` is the definition. A faster path names the limits that it knows, through `is_only`, so a new field turns
    off every such path, the CPU's fused kernel included, until that path is taught it.
    """

    packing: Packing | None = None

    def is_only(self, *limits: str) -> bool:
        """Whether these are the limits that are set."""
        return all((value is not None) == (name in limits) for name, value in vars(self).items())

    def mask(self, new: int, length: int, device: torch.device) -> Tensor:
        """[..., T, L]: True where one of the last T of L tokens sees a token."""
        visible = torch.ones(new, length, dtype=torch.bool, device=device).tril(length - new)
        if self.packing is not None:
            visible = visible & (self.packing.segments[:, None, -new:, None] == self.packing.segments[:, None, None, :])
        return visible


def checked_mask(mask: Tensor, ids: Tensor) -> Tensor:
    if mask.is_floating_point():  # An additive attention mask would be read backwards.
        raise UsageError(f"mask must be bool or integer, True on real tokens, not {mask.dtype}")
    checks.shape("mask", mask, ids.shape, ids)
    return mask.bool()


def check_documents(document_ids: Tensor, ids: Tensor) -> None:
    checks.indices("document_ids", document_ids)
    checks.shape("document_ids", document_ids, ids.shape, ids)


def document_starts(document_ids: Tensor) -> Tensor:
    """[B, L]: True where a run of equal ids begins."""
    return F.pad(document_ids[:, 1:] != document_ids[:, :-1], (1, 0), value=True)


def pack(mask: Tensor | None, document_ids: Tensor | None, cached: bool) -> tuple[Tensor, Packing]:
    """Each token's position among its document's real tokens [B, L], and the packing. Give at least one tensor."""
    if document_ids is None:
        assert mask is not None
        document_ids = torch.zeros_like(mask)
    starts = document_starts(document_ids)
    real = torch.ones_like(starts) if mask is None else mask
    before = real.cumsum(1) - real.long()
    positions = before - (before * starts).cummax(1).values
    segments = 2 * starts.flatten().cumsum(0).view_as(starts) + ~real
    if cached or (torch.compiler.is_compiling() and not segments.is_cuda):
        return positions, Packing(segments)
    flat = segments.flatten()
    ordered, order = (flat, None) if mask is None else sort_ids(flat, 2 * flat.shape[0] + 1)
    lengths = ordered.unique_consecutive(return_counts=True)[1]  # The forward's one host sync.
    return positions, Packing(segments, order, F.pad(lengths.cumsum(0), (1, 0)).int(), lengths.cpu())


def attend(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    """The last T of L tokens attend to those that they see: [B, heads, T, v's width].

    Packed rows go to the variable-length kernel where there is one, and else, past `LONGEST_MASKED`, to one call for
    each segment. Short rows, tokens that follow cached ones, and compiled code without that kernel take a dense mask.
    """
    new, length, packing = q.shape[2], k.shape[2], visibility.packing
    if q.device.type != "cpu" and k.shape[1] != q.shape[1]:  # Only some of their kernels take grouped heads.
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    if v.shape[-1] < q.shape[-1]:  # The fused kernels want one width. Without them, backward keeps all the scores.
        return attend(q, k, F.pad(v, (0, q.shape[-1] - v.shape[-1])), visibility)[..., : v.shape[-1]]
    if visibility.is_only() and new == length:
        return _attention(q, k, v)
    if visibility.is_only("packing") and packing is not None and packing.bounds is not None:
        on_kernel = has_varlen_kernel(q) and v.shape[-1] == q.shape[-1]
        if on_kernel or (not torch.compiler.is_compiling() and length > LONGEST_MASKED):
            return _by_segment(q, k, v, packing, on_kernel)
    return _attention(q, k, v, visibility.mask(new, length, q.device))


def has_varlen_kernel(q: Tensor) -> bool:
    """Whether FlashAttention takes these queries."""
    fits = q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] % 8 == 0 and q.shape[-1] <= 128
    return q.is_cuda and fits and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    grouped = bool(k.shape[1] != q.shape[1])
    return F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, enable_gqa=grouped)


def _by_segment(q: Tensor, k: Tensor, v: Tensor, packing: Packing, on_kernel: bool) -> Tensor:
    """With no mask: on the variable-length kernel, or else in one causal call for each segment."""
    (batch, _, length, _), (_, order, bounds, lengths) = q.shape, packing
    assert bounds is not None
    assert lengths is not None
    q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in (q, k, v))  # [B * T, heads, head_dim]
    if order is not None:
        q, k, v = (part.index_select(0, order) for part in (q, k, v))
    if on_kernel:
        from torch.nn.attention.varlen import varlen_attn

        y = varlen_attn(q, k, v, bounds, bounds, length, length, window_size=(-1, 0))
        assert isinstance(y, Tensor)
    else:
        sizes = lengths.tolist()
        segments = zip(*(part.transpose(0, 1)[None].split(sizes, 2) for part in (q, k, v)), strict=True)
        y = torch.cat([_attention(*segment)[0].transpose(0, 1) for segment in segments])
    if order is not None:
        y = torch.empty_like(y).index_copy(0, order, y)
    return y.unflatten(0, (batch, length)).transpose(1, 2)
