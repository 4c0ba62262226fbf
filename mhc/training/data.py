"""The Lightning data module. A batch depends on the seed and the step alone, so a run resumes exactly."""

import hashlib
import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor

from mhc import data
from mhc.config import Config
from mhc.config.schema import DataConfig
from mhc.data.batches import Batch, check_training, shares
from mhc.data.shards import Tokens
from mhc.data.sources import Source, source_names, warn_of_overlap
from mhc.errors import UsageError
from mhc.formats.load import find_tokenizer
from mhc.training.ranks import launcher_rank


@dataclass
class ValidationLoader:
    """One rank's `rows` of `limit` batches spread evenly over `tokens`, or of all of them.

    Every rank gets the same number of batches, padded with targets that the loss ignores.
    With `end_id`, the batches have document ids.
    """

    tokens: Tokens
    seq_len: int
    batch_size: int
    rows: slice
    limit: int | None = None
    end_id: int | None = None

    def __len__(self) -> int:
        batches = -(-data.validation_windows(self.tokens, self.seq_len) // self.batch_size)
        return batches if self.limit is None else min(batches, self.limit)

    def __iter__(self) -> Iterator[Batch]:
        total = data.validation_windows(self.tokens, self.seq_len)
        count = min(total, len(self) * self.batch_size)
        for first in range(0, count, self.batch_size):
            windows = [position * total // count for position in range(first, first + self.batch_size)[self.rows]]
            yield _with_documents(data.validation_batch(self.tokens, windows, self.seq_len), self.end_id)


class TextData(LightningDataModule):
    """The corpus that `data.*` describes. Building this reads and checks it.

    Attributes:
        val_shares: Each validation set's name, and its share of `val_loss`.
        val_limit: How many batches `val_dataloader` takes of each; None is all.
        shard: `(index, count)`: which part of a batch is this rank's. By default its rank and the world size.
        identity: What a checkpoint must agree with.
    """

    trainer: Trainer

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.settings, self.seed = config.data, config.seed
        self.seq_len: int = self.settings.seq_len
        self.batch_size: int = self.settings.batch_size
        self.val_limit: int | None = config.trainer.limit_val_batches
        self.shard: tuple[int, int] | None = None
        self.tokenizer = find_tokenizer(str(self.settings.tokenizer))
        self.vocab_size: int = config.model.get("vocab_size") or self.tokenizer.vocab_size
        if self.vocab_size < self.tokenizer.vocab_size:
            raise UsageError(
                f"model.vocab_size={self.vocab_size} is less than the {self.tokenizer.vocab_size} ids of the "
                f"tokenizer {self.tokenizer.name}: raise it, or leave it null"
            )
        self._end_id = self.tokenizer.end_id if self.settings.mask_documents else None
        self.train, self.val, self.val_shares, self.identity = self._read()

    @property
    def train_tokens(self) -> int:
        return len(self.train)

    def adopt(self, identity: Mapping[str, Any]) -> None:
        """Go on with a checkpoint's corpus, if that is this one as mhc 0.1 read it.

        That version trained on validation files inside `data.path`, and read tables as plain text.
        """
        if identity["sha256"] == self.identity["sha256"] or self.settings.weights is not None:
            return
        earlier = self._read(as_released=True)
        if earlier[-1]["sha256"] == identity["sha256"]:
            self.train, self.val, self.val_shares, self.identity = earlier
            warnings.warn(
                "this run goes on with the corpus that it began with: tables are read as plain text, and files "
                "of data.val_path that lie inside data.path are trained on",
                stacklevel=2,
            )

    def train_dataloader(self) -> Iterator[Batch]:
        """This rank's share of each step's batch, from the trainer's present step on."""
        shape: dict[str, Any] = {"batch_size": self.batch_size, "seq_len": self.seq_len, "rows": self._rows()}
        return (
            _with_documents(self.train.batch(seed=self.seed, step=step, **shape), self._end_id)
            for step in itertools.count(self.trainer.global_step)
        )

    def val_dataloader(self) -> list[ValidationLoader]:
        """A loader for each entry of `val_shares`, in its order."""
        return list(self.validation_loaders(self.val_limit).values())

    def validation_loaders(self, limit: int | None = None) -> dict[str, ValidationLoader]:
        return {
            name: ValidationLoader(tokens, self.seq_len, self.batch_size, self._rows(), limit, self._end_id)
            for name, tokens in self.val.items()
        }

    def validation_batches(self, limit: int | None = None) -> Iterator[Batch]:
        """The batches of all validation sets in turn."""
        return itertools.chain.from_iterable(self.validation_loaders(limit).values())

    def _rows(self) -> slice:
        index, count = self.shard or (self.trainer.global_rank, self.trainer.world_size)
        share = self.batch_size // count
        return slice(index * share, (index + 1) * share)

    def _read(
        self, as_released: bool = False
    ) -> tuple[data.Mixture, dict[str, Tokens], dict[str, float], dict[str, Any]]:
        paths, val_paths, weights = _sources(self.settings)
        names, held_out = source_names(paths), [path for path in val_paths if path is not None]
        exclude = None if as_released else held_out or None
        trained, val, records = [], {}, []
        for name, path, val_path in zip(names, paths, val_paths, strict=True):
            corpus = self._prepare(path, exclude, as_released)
            val_corpus = None if val_path is None else self._prepare(val_path, None, as_released)
            try:
                if val_corpus is None:
                    tokens, val[name] = data.split(corpus.tokens, self.settings.val_fraction, self.seq_len)
                else:
                    tokens, val[name] = corpus.tokens, val_corpus.tokens
                check_training(len(tokens), self.seq_len)
                data.validation_windows(val[name], self.seq_len)
            except UsageError as error:
                raise UsageError(f"in the source {path}, {error}" if paths[1:] else str(error)) from None
            trained.append(tokens)
            records.append({"sha256": corpus.sha256, "tokens": len(corpus.tokens), "trained": len(tokens)})
        mixture = data.Mixture(trained, weights)
        val_shares = {name: float(share) for name, share in zip(names, mixture.shares, strict=True)}
        if len(held_out) == len(paths) and all(path == held_out[0] for path in held_out):  # One set for all.
            val, val_shares = {"val": val[names[0]]}, {"val": 1.0}
        return mixture, val, val_shares, _identity(names, records)

    def _prepare(self, path: Source, exclude: Source, tables_as_text: bool) -> data.Corpus:
        return data.prepare(
            path,
            self.tokenizer,
            text_field=self.settings.text_field,
            encoding=self.settings.encoding,
            progress=launcher_rank() == 0,
            vocab_size=self.vocab_size,
            exclude=exclude,
            tables_as_text=tables_as_text,
        )


def _sources(settings: DataConfig) -> tuple[list[Source], list[Source], list[float]]:
    """Each source's path, validation path and weight. Without weights, a list of paths is one source."""
    path, val_path, weights = settings.path, settings.val_path, settings.weights
    if weights is None:
        return [path], [val_path], [1]
    paths = path if isinstance(path, list) else [path]
    shares(weights, len(paths))
    if repeated := [entry for index, entry in enumerate(paths) if entry in paths[:index]]:
        raise UsageError(f"data.path names {repeated[0]} twice: name it once, with a larger entry in data.weights")
    val_paths = val_path if isinstance(val_path, list) else [val_path] * len(paths)
    if len(val_paths) != len(paths):
        raise UsageError(
            f"data.val_path has {len(val_paths)} entries and data.path has {len(paths)}: with data.weights, give "
            "one for each source (null holds out its end), or one path for all"
        )
    if paths[1:] and None in val_paths:
        warn_of_overlap(paths)
    return paths, val_paths, weights


def _identity(names: list[str], records: list[dict[str, Any]]) -> dict[str, Any]:
    if len(records) == 1:
        return records[0]
    return {
        "sha256": hashlib.sha256(" ".join(record["sha256"] for record in records).encode()).hexdigest(),
        "tokens": sum(record["tokens"] for record in records),
        "trained": sum(record["trained"] for record in records),
        "sources": [{"name": name} | record for name, record in zip(names, records, strict=True)],
    }


def _with_documents(batch: tuple[Tensor, Tensor], end_id: int | None) -> Batch:
    return Batch(*batch, None if end_id is None else data.document_ids(batch[0], end_id))
