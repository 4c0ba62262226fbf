"""The model's two ends: from ids to vectors, and from vectors to logits or, with targets, their cross-entropy."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhc import ops
from mhc.errors import UsageError
from mhc.models.layers import Linear
from mhc.models.packing import checked_mask
from mhc.ops import checks
from mhc.ops.cross_entropy import IGNORE_INDEX, linear_cross_entropy


class Head(Linear):
    """x [..., dim] -> logits [..., vocab]. With `targets` [...] it gives their mean cross-entropy instead."""

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        return super().forward(x) if targets is None else linear_cross_entropy(x, self.weight, targets)


class TiedHead(nn.Module):
    """A `Head` that uses the embedding's weight.

    It owns nothing, so the weight has one name, and `to_empty`, loading and sharding cannot untie it.
    """

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.tied_to = (embedding,)  # In a tuple, or it would become a submodule.

    @property
    def weight(self) -> Tensor:
        return self.tied_to[0].weight

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight) if targets is None else linear_cross_entropy(x, self.weight, targets)


def look_up(embedding: nn.Module, ids: Tensor, mask: Tensor | None, dtype: str | None) -> Tensor:
    """ids [B, T] -> [B, T, dim], in the embedding's dtype unless `dtype` names another."""
    checks.indices("ids", ids)
    if ids.ndim != 2:
        raise UsageError(f"ids must be [batch, length], not {list(ids.shape)}")
    if mask is not None:
        ids = ids * checked_mask(mask, ids)  # Padding may hold any id.
    try:
        x = embedding(ids)
    except IndexError as error:
        last = len(embedding.weight) - 1  # type: ignore[arg-type]
        raise UsageError(f"ids must be from 0 to {last}, the vocabulary's size") from error
    return x if dtype is None else x.to(getattr(torch, dtype))


def logits_or_loss(head: nn.Module, h: Tensor, targets: Tensor | None, mask: Tensor | None) -> Tensor:
    """h [B, T, dim] -> logits [B, T, vocab], or the mean cross-entropy of the real tokens' `targets`."""
    if targets is None:
        return head(h)
    checks.indices("targets", targets)
    checks.shape("targets", targets, h.shape[:2], h)
    if mask is not None:
        targets = torch.where(mask.bool(), targets, IGNORE_INDEX)
    if isinstance(head, Head | TiedHead):
        return head(h, targets)
    logits = head(h).flatten(0, 1).float()  # A user's own head, or ours inside an adapter.
    total = F.cross_entropy(logits, targets.flatten().long(), reduction="sum")
    return total / (targets != IGNORE_INDEX).sum().clamp(min=1)
