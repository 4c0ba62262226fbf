"""Token files joined end to end, without a copy."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Shard(NamedTuple):
    """`length` ids of `dtype`, which start `offset` bytes into the file `path`."""

    path: str | Path
    dtype: str
    offset: int
    length: int

    def map(self) -> np.memmap:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.length)


class ShardedTokens:
    """The ids of several files as one read-only sequence. A slice is a view, and `np.asarray` reads it."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = list(shards)
        self._ends = np.cumsum([shard.length for shard in shards])
        self._span = range(self._ends[-1])
        # A map holds a file descriptor, and a corpus may have more shards than a process has of those.
        self._mapped = lru_cache(maxsize=64)(Shard.map)
        self.dtype = np.result_type(*{shard.dtype for shard in shards})

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.step in (None, 1):
            view = copy.copy(self)
            view._span = self._span[index]
            return view
        if isinstance(index, int | np.integer):
            return np.asarray(self[index:][:1])[0]
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        ids, done = np.empty(len(self), dtype or self.dtype), 0
        while done < len(ids):
            position = self._span.start + done
            index = self._ends.searchsorted(position, "right")
            part = self._mapped(self._shards[index])[position - self._ends[index] :][: len(ids) - done]
            ids[done : done + len(part)] = part
            done += len(part)
        return ids

    def tolist(self) -> list[int]:
        return np.asarray(self).tolist()


Tokens = np.ndarray | ShardedTokens
