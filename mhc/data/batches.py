"""The validation split, and batches as pure functions of their position in a run."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mhc.data.shards import Tokens
from mhc.errors import UsageError

MAX_VALIDATION_TOKENS = 150_000
IGNORE_INDEX = -100  # What cross_entropy skips by default.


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


def training_batch(
    tokens: Tokens, *, seed: int, step: int, batch_size: int, seq_len: int, rows: slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """`(inputs, targets)`, int64 `[rows, seq_len]`: those rows of the batch that `step` has over all ranks.

    An epoch cuts the tokens into adjoining windows at a random offset, and visits each once in random order.
    """
    check_training(len(tokens), seq_len)
    drawn = [training_sequence(tokens, seed, index, seq_len) for index in batch_rows(step, batch_size, rows)]
    return inputs_and_targets(drawn, seq_len)


def batch_rows(step: int, batch_size: int, rows: slice) -> range:
    """Which of a run's sequences those rows of `step`'s batch are."""
    if batch_size < 1:
        raise UsageError(f"data.batch_size is {batch_size}; it must be at least 1")
    return range(step * batch_size, (step + 1) * batch_size)[rows]


def training_sequence(tokens: Tokens, seed: int, index: int, seq_len: int) -> np.ndarray:
    """The `seq_len + 1` ids of the `index`-th sequence that is drawn from `tokens`."""
    # One window fewer than would fit, so that every offset gives the same number of them.
    windows = max(len(tokens) // seq_len - 1, 1)
    epoch, position = divmod(index, windows)
    offset, *keys = struct.unpack("<8Q", hashlib.blake2b(f"{seed} {epoch}".encode()).digest())
    start = offset % (len(tokens) - windows * seq_len) + _shuffled(position, windows, keys) * seq_len
    return np.asarray(tokens[start : start + seq_len + 1])


def inputs_and_targets(sequences: Sequence[np.ndarray], seq_len: int) -> tuple[Tensor, Tensor]:
    drawn = np.array(sequences, np.int64).reshape(-1, seq_len + 1)
    return torch.from_numpy(drawn[:, :-1].copy()), torch.from_numpy(drawn[:, 1:].copy())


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
