"""Cutting a `Transformer` into pipeline stages.

Shapes: B sequences of T tokens in a micro-batch, with n streams of width `dim`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mhc.models import KVCache, Transformer
from mhc.nn import aux_loss
from mhc.parallel.gradients import Reducer


class Stage(Transformer):
    """The `index`-th of `count` equal runs of `whole`'s layers, which it shares with `whole`.

    A stage hands the next one the streams [B, T, n, dim], the router losses so far [1] and, for single-pass mHC,
    the `pre` [B, T, n] with which the next sublayer reads.
    """

    sublayers: Any
    gradient_reducer: Reducer  # once it is sharded

    def __init__(self, whole: Transformer, index: int, count: int) -> None:
        nn.Module.__init__(self)  # Transformer's own would make new layers.
        self.config, self.index, self.first, self.last = whole.config, index, index == 0, index == count - 1
        self.autocast: torch.dtype | None = None  # A schedule runs backward too, which must not be autocast.
        size = len(whole.sublayers) // count
        self.positions = range(index * size, (index + 1) * size)
        if self.first or (self.last and whole.config["tie_embeddings"]):
            self.embedding = whole.embedding
        stack = whole.sublayers
        held: list[Any] = [stack[position] for position in self.positions]
        self.sublayers = (
            type(stack)(held) if isinstance(stack, nn.ModuleList) else type(stack)(*held, recompute=stack.recompute)
        )
        if self.last:
            self.reduce, self.norm, self.head = whole.reduce, whole.norm, whole.head
        streams = whole.config["stream_dtype"]
        self.stream_dtype: torch.dtype = getattr(torch, streams) if streams else whole.embedding.weight.dtype
        self.loss_dtype = torch.promote_types(self.stream_dtype, torch.float32)
        self.train(whole.training)

    def carried(self, batch: int, length: int, device: torch.device | str) -> tuple[Tensor, ...]:
        """Empty tensors like those that pass between two stages."""
        config = self.config
        streams = () if config["connection"] == "residual" else (config["streams"],)
        x = torch.empty(batch, length, *streams, config["dim"], dtype=self.stream_dtype, device=device)
        pre = [x.new_empty(batch, length, *streams, dtype=self.loss_dtype)] if self.single_pass else []
        return x, x.new_empty(1, dtype=self.loss_dtype), *pre

    @property
    def single_pass(self) -> bool:
        return self.config["single_pass"]

    def forward(  # type: ignore[override]
        self,
        *arrived: Tensor,
        ids: Tensor,
        cache: KVCache | None = None,
        mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Any:
        """Every stage has the micro-batch's `ids`, for hash layers, and its `document_ids`.

        The last one gives the logits or, with `targets`, [2]: their mean cross-entropy and the router losses.
        """
        with torch.autocast(ids.device.type, self.autocast, enabled=self.autocast is not None):
            x, routers, *pre = (self.embed(ids, mask), 0) if self.first else arrived
            context = self.context(ids, x, cache, mask=mask, document_ids=document_ids)
            if self.single_pass:
                x, *pre = self.sublayers.carry(x, pre[0] if pre else None, context)
            else:
                x = self.sublayers(x, context)
            routers = routers + aux_loss(self.sublayers).to(self.loss_dtype).view(1)
            if not self.last:
                return x.contiguous(), routers, *(part.contiguous() for part in pre)
            result = self.predict(self.sublayers.collapse(x, *pre) if pre else x, targets, mask).to(self.loss_dtype)
            return result if targets is None else torch.cat([result.view(1), routers])
