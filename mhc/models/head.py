"""The last layer: logits, or with targets their cross-entropy."""

from torch import Tensor, nn

from mhc import ops
from mhc.models.layers import Linear
from mhc.ops.cross_entropy import linear_cross_entropy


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
