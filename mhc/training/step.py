"""One batch through the model, micro-batch by micro-batch."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn

import mhc
from mhc.data.batches import IGNORE_INDEX, Batch
from mhc.nn import Router
from mhc.parallel import no_sync
from mhc.training.objective import Objective


class Passes:
    """The forward and backward passes of one rank. A batch is on the model's device, and nothing here syncs with it.

    Attributes:
        routers: The model's routers. `mhc.aux_loss` and `mhc.update_balance` walk these instead of the whole model.
    """

    def __init__(self, objective: Objective, micro_batch_size: int | None, backward: Callable[[Tensor], None]) -> None:
        self.objective, self.micro_batch_size, self.backward = objective, micro_batch_size, backward
        self.routers = nn.ModuleList(module for module in objective.model.modules() if isinstance(module, Router))

    def train(self, batch: Batch) -> Tensor:
        """Accumulate the gradient of the batch's mean loss. Returns [2]: that loss alone, and with the routers'."""
        micro_batches, losses = list(self._split(batch)), []
        for index, micro_batch in enumerate(micro_batches, 1):
            loss, balance = self.objective.training_loss(*micro_batch)
            total = loss if balance is None else loss + balance
            if self.routers:
                total = total + mhc.aux_loss(self.routers)
            reduced_later = no_sync(self.objective.model) if index < len(micro_batches) else nullcontext()
            with torch.autocast(loss.device.type, enabled=False), reduced_later:
                self.backward(total / len(micro_batches) if len(micro_batches) > 1 else total)
            losses += [loss.detach(), total.detach()]
        return _widened(torch.stack(losses)).view(-1, 2).mean(0)

    def validate(self, batch: Batch) -> Tensor:
        """[micro-batches, 2]: the summed cross-entropy of each, and how many targets it has."""
        sums = []
        for micro_batch in self._split(batch):
            count = (micro_batch[1] != IGNORE_INDEX).sum()
            loss = _widened(self.objective.cross_entropy(*micro_batch))
            sums.append(torch.stack([torch.where(count > 0, loss * count, 0), count]))  # All padding has a NaN mean.
        return torch.stack(sums)

    def _split(self, batch: Batch) -> Iterator[Batch]:
        """Equal parts: the settings' check has seen to that."""
        size = self.micro_batch_size or len(batch.inputs)
        return iter(batch.split(size))


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
