"""Rows of whole sequences, where a text has windows."""

from dataclasses import dataclass

import numpy as np

# The flags beside an id of a chat corpus.
TARGET, OPENS_SEQUENCE, OPENS_CONVERSATION = (np.uint32(1 << bit) for bit in (31, 30, 29))
ID = OPENS_CONVERSATION - np.uint32(1)

Row = list[np.ndarray]  # the flagged ids of each sequence in it


@dataclass
class PackedRows:
    """Conversations in rows. Its length is the number of their tokens. The arrays are maps of files in the cache.

    Attributes:
        tokens: The corpus's flagged ids.
        sequences: [sequences, 2]: the start and stop of each in `tokens`, row after row.
        bounds: [rows + 1]: where each row's sequences begin.
        conversations: How many are in the rows.
        too_long, held_out: How many others are left out: those that fit in no row, and those that are validated on.
        longest: The positions that the longest of them all needs.
        packed: If false, each sequence has a row to itself.
    """

    tokens: np.ndarray
    sequences: np.ndarray
    bounds: np.ndarray
    size: int
    conversations: int
    too_long: int
    held_out: int
    longest: int
    packed: bool = True

    def __len__(self) -> int:
        return self.size

    @property
    def count(self) -> int:
        """The number of rows."""
        return len(self.bounds) - 1 if self.packed else len(self.sequences)

    def row(self, index: int) -> Row:
        """One past the last is empty, which lets every rank run the same number of batches."""
        if index >= self.count:
            return []
        first, last = self.bounds[index : index + 2] if self.packed else (index, index + 1)
        return [self.tokens[start:stop] for start, stop in self.sequences[first:last].tolist()]
