"""The order in which a run draws its sequences, and its position in that order.

An epoch cuts a source into adjoining windows at a random offset, and visits each once in random order.
Conversations come in rows that are packed already, and an epoch visits each of those.
"""

import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import compress
from typing import Any

from torch import Tensor

from mhc.data.batches import check_training, make_batch
from mhc.data.rows import PackedRows, Row
from mhc.data.shards import Tokens
from mhc.errors import UsageError

# After so many windows in a row that were seen already, next to nothing of an epoch is left.
_MAX_SEARCH = 10_000


class Mixture:
    """`sources` of tokens, of which each gives its share of `weights` of the sequences, whatever its size.

    The sources take turns evenly, and each gives its sequences in the order that it would alone.
    """

    def __init__(self, sources: Sequence[Tokens | PackedRows], weights: Sequence[float]) -> None:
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

    def counts(self, sequences: int) -> list[int]:
        """How many of a run's first `sequences` each source gives."""
        counts, left = [], Fraction(1)
        for share in self.shares:
            counts.append(math.floor(sequences * share / left) if share else 0)
            sequences, left = sequences - counts[-1], left - share
        return counts

    def batch(
        self, *, seed: int, step: int, batch_size: int, seq_len: int, rows: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """`(inputs, targets)`, int64 `[rows, seq_len]`: those rows of the batch that `step` has over all ranks."""
        if batch_size < 1:
            raise UsageError(f"data.batch_size is {batch_size}; it must be at least 1")
        return make_batch(Sampler(self, seed, seq_len, step * batch_size).draw(batch_size, rows), seq_len)[:2]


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


class Sampler:
    """Draws a mixture's sequences, from the `drawn`-th on. All ranks draw alike, and each reads its own rows."""

    def __init__(self, mixture: Mixture, seed: int, seq_len: int, drawn: int = 0) -> None:
        self.mixture, self.seed, self.seq_len, self.drawn = mixture, seed, seq_len, drawn
        for tokens in compress(mixture.sources, mixture.shares):
            check_training(*self._extent(tokens))
        self._shuffles: list[_Shuffle] = []
        for tokens, count in zip(mixture.sources, mixture.counts(drawn), strict=True):
            size, length = self._extent(tokens)
            epoch, visited = divmod(count, _window_count(size, length))
            self._shuffles.append(_Shuffle(size, epoch, seed, length, visited))

    def draw(self, count: int, rows: slice = slice(None)) -> list[Tokens | Row]:
        """Move on by `count` sequences, and give the `seq_len + 1` tokens of each of their `rows`."""
        numbers = range(self.drawn, self.drawn + count)
        before, after = self.mixture.counts(numbers.start), self.mixture.counts(numbers.stop)
        taken = [[self._next(source) for _ in range(after[source] - first)] for source, first in enumerate(before)]
        self.drawn, windows = numbers.stop, []
        for source, index in map(self.mixture.locate, numbers[rows]):
            shuffle, position = taken[source][index - before[source]]
            start, tokens = shuffle.start(position), self.mixture.sources[source]
            windows.append(
                tokens.row(start) if isinstance(tokens, PackedRows) else tokens[start : start + self.seq_len + 1]
            )
        return windows

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain values. `drawn` counts from the last change of weights."""
        sources = [
            {"epoch": last.epoch, "shuffles": [[one.seed, one.seq_len, one.visited] for one in [*last.earlier, last]]}
            for last in self._shuffles
        ]
        return {"shares": list(map(str, self.mixture.shares)), "drawn": self.drawn, "sources": sources}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue each source from a position, which may have been reached with another seed, length or weights."""
        self.drawn = state["drawn"] if state["shares"] == list(map(str, self.mixture.shares)) else 0
        self._shuffles = []
        for tokens, source in zip(self.mixture.sources, state["sources"], strict=True):
            stored = [row for row in source["shuffles"] if row[-1]]
            size, length = self._extent(tokens)
            if not stored or stored[-1][:2] != [self.seed, length]:
                stored.append([self.seed, length, 0])
            shuffles: list[_Shuffle] = []
            for seed, seq_len, visited in stored:
                shuffles.append(_Shuffle(size, source["epoch"], seed, seq_len, visited, tuple(shuffles)))
            self._shuffles.append(shuffles[-1])

    def _extent(self, tokens: Tokens | PackedRows) -> tuple[int, int]:
        """The size and the window length of a source's shuffle. Rows are shuffled as windows of length 1 are."""
        return (tokens.count + 1, 1) if isinstance(tokens, PackedRows) else (len(tokens), self.seq_len)

    def _next(self, source: int) -> tuple["_Shuffle", int]:
        shuffle = self._shuffles[source]
        while (position := shuffle.advance()) is None:
            shuffle = self._shuffles[source] = _Shuffle(shuffle.size, shuffle.epoch + 1, self.seed, shuffle.seq_len)
        return shuffle, position


def _window_count(size: int, seq_len: int) -> int:
    """One fewer than would fit, so that every offset gives the same number."""
    return max(size // seq_len - 1, 1)


class _Shuffle:
    """The windows of `size` tokens in a random order that takes no memory, of which the first `visited` are past.

    If the seed or the length changes within an epoch, a new shuffle finishes that epoch. It passes over each window
    that overlaps one which the `earlier` shuffles gave.
    """

    def __init__(
        self, size: int, epoch: int, seed: int, seq_len: int, visited: int = 0, earlier: Sequence["_Shuffle"] = ()
    ) -> None:
        self.size, self.epoch, self.seed, self.seq_len = size, epoch, seed, seq_len
        self.visited, self.earlier = visited, earlier
        name = f"{seed} {epoch} {len(earlier)}" if earlier else f"{seed} {epoch}"
        offset, *keys = struct.unpack("<8Q", hashlib.blake2b(name.encode()).digest())
        if earlier:  # Lined up with the first, so that as few windows as possible are partly seen.
            self.offset: int = earlier[0].offset % seq_len
            self.count = (size - 1 - self.offset) // seq_len
        else:
            self.count = _window_count(size, seq_len)
            self.offset = offset % max(size - self.count * seq_len, 1)
        bits = max((self.count - 1).bit_length(), 4)
        self._mask, self._half = (1 << bits) - 1, bits // 2
        self._rounds = [(key | 1, key >> 32, pow(key | 1, -1, 1 << bits)) for key in keys[:4]]

    def advance(self) -> int | None:
        """Visit the next window that is unseen, and give its position in the order; None at the epoch's end."""
        for position in range(self.visited, min(self.visited + _MAX_SEARCH, self.count)):
            if not (self.earlier and self._seen(self.start(position))):
                self.visited = position + 1
                return position
        return None

    def start(self, position: int) -> int:
        """The first token of the window at `position` in the order.

        Each round is a bijection on the mask's bits. Repeating them until the result is in range keeps it one.
        """
        while True:
            for factor, shift, _ in self._rounds:
                position = (position * factor + shift) & self._mask
                position ^= position >> self._half
            if position < self.count:
                return self.offset + position * self.seq_len

    def _position(self, window: int) -> int:
        """The inverse: where in the order the `window`-th window of the source comes."""
        while True:
            for _, shift, inverse in reversed(self._rounds):
                window ^= (window >> self._half) ^ (window >> 2 * self._half)
                window = ((window - shift) * inverse) & self._mask
            if window < self.count:
                return window

    def _seen(self, start: int) -> bool:
        return any(shuffle._gave(start, start + self.seq_len) for shuffle in self.earlier)

    def _gave(self, start: int, stop: int) -> bool:
        """Whether a window that this shuffle gave has any of the inputs from `start` to `stop`."""
        first, last = (start - self.offset) // self.seq_len, (stop - 1 - self.offset) // self.seq_len
        return any(
            self._position(window) < self.visited and not self._seen(self.offset + window * self.seq_len)
            for window in range(max(first, 0), min(last + 1, self.count))
        )
