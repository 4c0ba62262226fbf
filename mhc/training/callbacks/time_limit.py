"""The callback behind `trainer.max_time`."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from mhc.training import ranks


class TimeLimit(Timer):
    """Rank 0's clock decides. Lightning's `Timer` would broadcast that in every step, with host syncs."""

    def __init__(self, duration: str, votes: ranks.Votes) -> None:
        super().__init__(duration)
        self.is_up = votes.add(lambda: ranks.rank() == 0 and (self.time_remaining() or 0) <= 0)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.is_up():
            trainer.should_stop = True
