"""Batches: windows of tokens as inputs and targets, their documents, and the validation split."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mhc.data.rows import ID, TARGET, PackedRows, Row
from mhc.data.shards import ShardedTokens, Tokens
from mhc.errors import UsageError

MAX_VALIDATION_TOKENS = 150_000
IGNORE_INDEX = -100  # What cross_entropy skips by default.
_SCAN_TOKENS = 2**20


class Batch(NamedTuple):
    """Each tensor is [sequences, seq_len]. A target of -100 is ignored.

    `mask` is bool, and False on padding, which only ever ends a row. The others are int64.
    """

    inputs: Tensor
    targets: Tensor
    document_ids: Tensor | None = None
    mask: Tensor | None = None

    def target_count(self) -> Tensor:
        return (self.targets != IGNORE_INDEX).sum()

    def split(self, size: int) -> list["Batch"]:
        """Micro-batches of `size` sequences."""
        starts = range(0, len(self.inputs), size)
        return [self._map(itemgetter(slice(start, start + size))) for start in starts]

    def trimmed(self) -> "Batch":
        """Without the columns that are padding in every row."""
        length = None if self.mask is None else max(int(self.mask.sum(1).max()), 1)
        return self._map(lambda part: part[:, :length])

    def to(self, device: torch.device | str) -> "Batch":
        return self._map(lambda part: part.to(device))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        parts: list[Any] = [None if part is None else function(part) for part in self]
        return Batch(*parts)


def split(tokens: Tokens, val_fraction: float, seq_len: int) -> tuple[Tokens, Tokens]:
    """Views `(train, val)`; `val` is the last `val_fraction` of the tokens, up to `MAX_VALIDATION_TOKENS`."""
    if not 0 < val_fraction < 1:
        raise UsageError(f"data.val_fraction is {val_fraction}; it must lie strictly between 0 and 1")
    check_training(len(tokens), seq_len)
    held_out = min(round(len(tokens) * val_fraction), MAX_VALIDATION_TOKENS)
    if held_out < 2:
        raise UsageError(
            f"the corpus is too short: data.val_fraction={val_fraction} of its {len(tokens):,} tokens is "
            f"{held_out}, and validation needs 2. Give more text or raise data.val_fraction"
        )
    check_training(len(tokens) - held_out, seq_len)
    return tokens[:-held_out], tokens[-held_out:]


def document_ids(inputs: Tensor, end_id: int) -> Tensor:
    """Which document of its row each token of `inputs` `[rows, seq_len]` is in; int64 of the same shape.

    An end token opens the next document, as it does in generation. So no target depends on another document.
    """
    return torch.cumsum(inputs == end_id, dim=-1)


class Documents(NamedTuple):
    """How documents are told apart: by the end token, by a start token, or by a token file's index."""

    end_id: int
    start_id: int | None = None

    def starts(self, tokens: Tokens) -> np.ndarray:
        """bool `[len(tokens)]`: where a document opens. What directly follows an end token is in that one's."""
        ids = np.asarray(tokens)
        starts = np.zeros(len(ids), bool) if self.start_id is None else ids == self.start_id
        if isinstance(tokens, ShardedTokens):
            starts[tokens.indexed_documents()] = True
        ends = ids == self.end_id
        starts[1:] &= ~ends[:-1]
        return starts | ends

    def check(self, tokens: Tokens, source: object, option: str) -> None:
        """Refuse the `tokens` of token files if nothing in them ends one document and begins another."""
        inner = tokens[1:-1]
        if any(self.starts(inner[at : at + _SCAN_TOKENS]).any() for at in range(0, len(inner), _SCAN_TOKENS)):
            return
        marks = f"end token ({self.end_id})" + ("" if self.start_id is None else f", start token ({self.start_id})")
        raise UsageError(
            f"{option} finds no {marks} or index of documents in {source}, so it would mask nothing: use the "
            "tokenizer that made those ids, or turn it off"
        )


def make_batch(
    windows: Sequence[Tokens | Row], seq_len: int, documents: Documents | None = None, beside: Sequence[object] = ()
) -> Batch:
    """A row for each window of up to `seq_len + 1` tokens, or `Row`. Past its end, inputs are 0 and targets -100.

    beside: the sources that the windows come from. If any has conversations, every batch has a mask and, if they are
        packed, document ids: so all ranks call the model alike, whichever rows they drew.
    """
    inputs = np.zeros((len(windows), seq_len), np.int64)
    targets, starts = np.full_like(inputs, IGNORE_INDEX), np.zeros_like(inputs, bool)
    lengths = np.zeros((len(windows), 1), np.int64)
    for row, window in enumerate(windows):
        if isinstance(window, list):
            lengths[row] = _fill(inputs[row], targets[row], starts[row], window)
            continue
        ids = np.asarray(window)
        real = lengths[row] = max(len(ids) - 1, 0)
        inputs[row, :real], targets[row, :real] = ids[:-1], ids[1:]
        if documents:
            starts[row, :real] = documents.starts(window)[:real]
    chat = [source for source in beside if isinstance(source, PackedRows)]
    numbers = torch.from_numpy(starts).cumsum(-1) if documents or any(rows.packed for rows in chat) else None
    mask = torch.from_numpy(np.arange(seq_len) < lengths) if chat else None
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), numbers, mask)


def _fill(inputs: np.ndarray, targets: np.ndarray, starts: np.ndarray, row: Row) -> int:
    """Write a row's sequences, each a document, as is the padding after them. Returns the positions that they take."""
    at = 0
    for flagged in row:
        ids, stop = (flagged & ID).astype(np.int64), at + len(flagged) - 1
        inputs[at:stop], targets[at:stop] = ids[:-1], np.where(flagged[1:] & TARGET, ids[1:], IGNORE_INDEX)
        starts[stop : stop + 1], at = True, stop
    return at


def validation_windows(tokens: Tokens | PackedRows, seq_len: int) -> int:
    """How many windows it takes to have every token but the first as a target; of conversations, how many rows."""
    _check_seq_len(seq_len)
    if isinstance(tokens, PackedRows):
        return tokens.count
    if len(tokens) < 2:
        raise UsageError(f"the validation set is too short: it has {len(tokens)} token, and needs at least 2")
    return -(-(len(tokens) - 1) // seq_len)


def validation_batch(tokens: Tokens, windows: Sequence[int], seq_len: int) -> tuple[Tensor, Tensor]:
    """`(inputs, targets)`, int64 `[len(windows), seq_len]`. Past the end, inputs are 0 and targets -100.

    A window beyond the last is all padding, which lets every rank run the same number of batches.
    """
    if min(windows, default=0) < 0:
        raise UsageError(f"validation window {min(windows)} does not exist; they count from 0")
    return make_batch([_validation_window(tokens, window, seq_len) for window in windows], seq_len)[:2]


@dataclass
class ValidationLoader:
    """One rank's `rows` of `limit` batches spread evenly over `tokens`, or of all of them.

    Every rank gets the same number of batches, padded with targets that the loss ignores.
    """

    tokens: Tokens | PackedRows
    seq_len: int
    batch_size: int
    rows: slice
    limit: int | None = None
    documents: Documents | None = None

    def __len__(self) -> int:
        batches = -(-validation_windows(self.tokens, self.seq_len) // self.batch_size)
        return batches if self.limit is None else min(batches, self.limit)

    def __iter__(self) -> Iterator[Batch]:
        total = validation_windows(self.tokens, self.seq_len)
        count = min(total, len(self) * self.batch_size)
        for first in range(0, count, self.batch_size):
            positions = range(first, first + self.batch_size)[self.rows]
            windows = [_validation_window(self.tokens, at * total // count, self.seq_len) for at in positions]
            yield make_batch(windows, self.seq_len, self.documents, [self.tokens])


def _validation_window(tokens: Tokens | PackedRows, window: int, seq_len: int) -> Tokens | Row:
    if isinstance(tokens, PackedRows):
        return tokens.row(window)
    return tokens[window * seq_len : (window + 1) * seq_len + 1]


def _check_seq_len(seq_len: int) -> None:
    if seq_len < 1:
        raise UsageError(f"data.seq_len is {seq_len}; it must be at least 1")


def check_training(count: int, seq_len: int) -> None:
    _check_seq_len(seq_len)
    if count <= seq_len:
        raise UsageError(
            f"the corpus is too short: it has {count:,} tokens to train on, and one sequence of "
            f"data.seq_len={seq_len} needs {seq_len + 1:,}. Give more text or lower data.seq_len"
        )
