"""The Lightning data module. A batch depends on the seed and the step alone, so a run resumes exactly."""

import itertools
from collections.abc import Iterator

from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor

from mhc import data
from mhc.data.cache import Corpus
from mhc.data.sources import Source
from mhc.errors import UsageError
from mhc.training.ranks import launcher_rank
from mhc.training.settings import Config

Batch = tuple[Tensor, Tensor]  # inputs and targets, each [sequences, seq_len]


class TextData(LightningDataModule):
    """The corpus that `data.*` describes. Building this reads and checks it."""

    trainer: Trainer

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.settings, self.seed = config["data"], config["seed"]
        self.seq_len: int = self.settings["seq_len"]
        self.batch_size: int = self.settings["batch_size"]
        self.tokenizer = data.load_tokenizer(str(self.settings["tokenizer"]))
        self.vocab_size: int = config["model"].get("vocab_size") or self.tokenizer.vocab_size
        if self.vocab_size < self.tokenizer.vocab_size:
            raise UsageError(
                f"model.vocab_size={self.vocab_size} is less than the {self.tokenizer.vocab_size} ids of the "
                f"tokenizer {self.tokenizer.name}: raise it, or leave it null"
            )
        corpus = self._prepare(self.settings["path"])
        if self.settings["val_path"] is None:
            self.train, self.val = data.split(corpus.tokens, self.settings["val_fraction"], self.seq_len)
        else:
            self.train, self.val = corpus.tokens, self._prepare(self.settings["val_path"]).tokens
        self._training_batch(0, slice(1))  # Raises if the corpus is shorter than a sequence.
        self.val_windows = data.validation_windows(self.val, self.seq_len)
        # What a checkpoint must agree with.
        self.identity = {"sha256": corpus.sha256, "tokens": len(corpus.tokens), "trained": len(self.train)}

    def train_dataloader(self) -> Iterator[Batch]:
        """This rank's share of each step's batch, from the trainer's present step on."""
        rows = self._rows()
        return (self._training_batch(step, rows) for step in itertools.count(self.trainer.global_step))

    def validation_batches(self, limit: int | None = None) -> Iterator[Batch]:
        """This rank's share of `limit` batches spread evenly over the split, or of all of it.

        Every rank gets the same number of batches, padded with targets that the loss ignores.
        """
        count = self.val_windows if limit is None else min(self.val_windows, limit * self.batch_size)
        for first in range(0, count, self.batch_size):
            positions = range(first, first + self.batch_size)[self._rows()]
            windows = [position * self.val_windows // count for position in positions]
            yield data.validation_batch(self.val, windows, self.seq_len)

    def _rows(self) -> slice:
        share, rank = self.batch_size // self.trainer.world_size, self.trainer.global_rank
        return slice(rank * share, (rank + 1) * share)

    def _training_batch(self, step: int, rows: slice) -> Batch:
        return data.training_batch(
            self.train, seed=self.seed, step=step, batch_size=self.batch_size, seq_len=self.seq_len, rows=rows
        )

    def _prepare(self, path: Source) -> Corpus:
        return data.prepare(
            path,
            self.tokenizer,
            text_field=self.settings["text_field"],
            encoding=self.settings["encoding"],
            progress=launcher_rank() == 0,
            vocab_size=self.vocab_size,
        )
