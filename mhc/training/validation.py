"""The validation sets as Lightning's loop takes them, and their losses."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mhc.data.batches import Batch
from mhc.training import ranks
from mhc.training.data import TextData


class RunData(TextData):
    """Validates on `trainer.limit_val_batches` on the way, and on the whole split once the trainer is to stop."""

    def val_dataloader(self) -> list["_Loader"]:  # type: ignore[override]
        return [_Loader(self, name) for name in self.val_shares]


@dataclass
class _Loader:
    """It has no length, which Lightning would take only once."""

    data: TextData
    name: str

    def __iter__(self) -> Iterator[Batch]:
        limit = None if self.data.trainer.should_stop else self.data.val_limit
        return iter(self.data.validation_loaders(limit)[self.name])


def validation_losses(sums: list[list[Tensor]], shares: Mapping[str, float]) -> dict[str, float]:
    """`val_loss`, and `val_loss/NAME` if there are several sets, over all ranks, which all call this.

    sums: for each set in `shares`, its batches' [micro-batches, 2] of summed loss and count.
    """
    losses = {}
    for name, batches in zip(shares, sums, strict=True):
        loss, count = ranks.all_reduce_sum(torch.cat(batches)).cpu().double().sum(0)  # MPS and NPUs have no float64.
        losses[name] = float(loss / count)
    each = {f"val_loss/{name}": loss for name, loss in losses.items() if len(losses) > 1}
    return {"val_loss": sum(share * losses[name] for name, share in shares.items() if share)} | each
