"""Several sources of tokens, drawn from in fixed shares."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mhc.data.batches import batch_rows, check_training, inputs_and_targets, training_sequence
from mhc.data.shards import Tokens
from mhc.data.sources import Source, entries
from mhc.errors import UsageError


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
        drawn: list[np.ndarray] = []
        for source, index in map(self.locate, batch_rows(step, batch_size, rows)):
            check_training(len(self.sources[source]), seq_len)
            drawn.append(training_sequence(self.sources[source], seed, index, seq_len))
        return inputs_and_targets(drawn, seq_len)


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


def source_names(sources: Sequence[Source]) -> list[str]:
    """A distinct name for each source: the last part of their paths that tells them apart, less suffixes."""
    paths = []
    for source in sources:
        parts = [part for part in Path(entries(source or "corpus")[0]).parts if not re.search(r"[*?]", part)]
        words = [re.sub(r"[^\w-]+", "_", part.lstrip(".").partition(".")[0]).strip("_") for part in parts]
        paths.append([word for word in words if word] or ["corpus"])
    for depth in range(1, max(map(len, paths)) + 1):
        names = [words[max(len(words) - depth, 0)] for words in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{words[-1]}_{index}" for index, words in enumerate(paths)]


def document_ids(inputs: Tensor, end_id: int) -> Tensor:
    """Which document of its row each token of `inputs` `[rows, seq_len]` is in; int64 of the same shape.

    An end token opens the next document, as it does in generation. So no target depends on another document.
    """
    return torch.cumsum(inputs == end_id, dim=-1)
