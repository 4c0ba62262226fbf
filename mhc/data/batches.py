"""The validation split, and batches as pure functions of their position in a run."""

import hashlib
import math
import struct
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mhc.data.shards import Tokens
from mhc.errors import UsageError

MAX_VALIDATION_TOKENS = 150_000
IGNORE_INDEX = -100  # What cross_entropy skips by default.


class Batch(NamedTuple):
    """Each tensor is int64 [sequences, seq_len]. A target of -100 is ignored."""

    inputs: Tensor
    targets: Tensor
    document_ids: Tensor | None = None

    def target_count(self) -> Tensor:
        return (self.targets != IGNORE_INDEX).sum()

    def split(self, size: int) -> list["Batch"]:
        """Micro-batches of `size` sequences."""
        starts = range(0, len(self.inputs), size)
        return [self._make(None if part is None else part[i : i + size] for part in self) for i in starts]

    def to(self, device: torch.device | str) -> "Batch":
        return self._make(None if part is None else part.to(device) for part in self)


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


class Mixture:
    """`sources` of tokens, of which each gives its share of `weights` of the sequences, whatever its size.

    The sources take turns evenly, and each gives its sequences in the order that it would alone.
    """

    def __init__(self, sources: Sequence[Tokens], weights: Sequence[float]) -> None:
        self.sources, self.shares = list(sources), shares(weights, len(sources))

    def __len__(self) -> int:
        """The number of tokens that are drawn from."""
        return sum(len(tokens) for tokens, share in zip(self.sources, self.shares, strict=True) if share)

    def locate(self, sequence: int) -> tuple[int, int]:
        """The source of a run's `sequence`-th sequence, and how many that source gave before it.

        The first source takes its share of the sequence numbers, evenly spaced; the others split the rest alike.
        """
        source, left = 0, Fraction(1)
        while True:
            rate = self.shares[source] / left
            taken = math.floor(sequence * rate)
            if math.floor((sequence + 1) * rate) > taken:
                return source, taken
            source, sequence, left = source + 1, sequence - taken, left - self.shares[source]

    def batch(
        self, *, seed: int, step: int, batch_size: int, seq_len: int, rows: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """`(inputs, targets)`, int64 `[rows, seq_len]`: those rows of the batch that `step` has over all ranks."""
        if batch_size < 1:
            raise UsageError(f"data.batch_size is {batch_size}; it must be at least 1")
        places = map(self.locate, range(step * batch_size, (step + 1) * batch_size)[rows])
        sequences = [_sequence(self.sources[source], seed, index, seq_len) for source, index in places]
        drawn = np.array(sequences, np.int64).reshape(-1, seq_len + 1)
        return torch.from_numpy(drawn[:, :-1].copy()), torch.from_numpy(drawn[:, 1:].copy())


def shares(weights: Sequence[float], sources: int) -> list[Fraction]:
    """`weights` scaled to sum to 1. They are taken as written, so that [0.3, 0.1] draws what [3, 1] draws."""
    if len(weights) != sources:
        raise UsageError(
            f"data.weights has {len(weights)} entries and data.path has {sources}: give one weight for each "
            "source, as in data.path=[web,code] data.weights=[3,1]"
        )
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UsageError(f"data.weights={list(weights)} must be numbers, 0 or more, and not all 0")
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def training_batch(
    tokens: Tokens, *, seed: int, step: int, batch_size: int, seq_len: int, rows: slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """`(inputs, targets)`, int64 `[rows, seq_len]`: those rows of the batch that `step` has over all ranks.

    An epoch cuts the tokens into adjoining windows at a random offset, and visits each once in random order.
    """
    return Mixture([tokens], [1]).batch(seed=seed, step=step, batch_size=batch_size, seq_len=seq_len, rows=rows)


def _sequence(tokens: Tokens, seed: int, index: int, seq_len: int) -> np.ndarray:
    """The `seq_len + 1` ids of the `index`-th sequence that is drawn from `tokens`."""
    check_training(len(tokens), seq_len)
    # One window fewer than would fit, so that every offset gives the same number of them.
    windows = max(len(tokens) // seq_len - 1, 1)
    epoch, position = divmod(index, windows)
    offset, *keys = struct.unpack("<8Q", hashlib.blake2b(f"{seed} {epoch}".encode()).digest())
    start = offset % (len(tokens) - windows * seq_len) + _shuffled(position, windows, keys) * seq_len
    return np.asarray(tokens[start : start + seq_len + 1])


def document_ids(inputs: Tensor, end_id: int) -> Tensor:
    """Which document of its row each token of `inputs` `[rows, seq_len]` is in; int64 of the same shape.

    An end token opens the next document, as it does in generation. So no target depends on another document.
    """
    return torch.cumsum(inputs == end_id, dim=-1)


def validation_windows(tokens: Tokens, seq_len: int) -> int:
    """How many windows it takes to have every token but the first as a target."""
    _check_seq_len(seq_len)
    if len(tokens) < 2:
        raise UsageError(f"the validation set is too short: it has {len(tokens)} token, and needs at least 2")
    return -(-(len(tokens) - 1) // seq_len)


def validation_batch(tokens: Tokens, windows: Sequence[int], seq_len: int) -> tuple[Tensor, Tensor]:
    """`(inputs, targets)`, int64 `[len(windows), seq_len]`. Past the end, inputs are 0 and targets -100.

    A window beyond the last is all padding, which lets every rank run the same number of batches.
    """
    inputs = np.zeros((len(windows), seq_len), np.int64)
    targets = np.full_like(inputs, IGNORE_INDEX)
    for row, window in enumerate(windows):
        if window < 0:
            raise UsageError(f"validation window {window} does not exist; they count from 0")
        span = np.asarray(tokens[window * seq_len : (window + 1) * seq_len + 1])
        real = max(len(span) - 1, 0)
        inputs[row, :real], targets[row, :real] = span[:-1], span[1:]
    return torch.from_numpy(inputs), torch.from_numpy(targets)


def _shuffled(position: int, count: int, keys: list[int]) -> int:
    """Entry `position` of a keyed permutation of `range(count)`, without building it.

    Each round is a bijection on `bits` bits. Repeating them until the result is in range keeps it one.
    """
    bits = max((count - 1).bit_length(), 4)
    mask, half = (1 << bits) - 1, bits // 2
    while True:
        for key in keys[:4]:
            position = (position * (key | 1) + (key >> 32)) & mask
            position ^= position >> half
        if position < count:
            return position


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
