"""Token files joined end to end, without a copy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# A map holds a file descriptor, and a corpus may have more shards than a process has of those.
_MAX_OPEN = 64


class Shard(NamedTuple):
    """`length` ids of `dtype`, which start `offset` bytes into the file `path`."""

    path: Path
    dtype: str
    offset: int
    length: int

    def map(self) -> np.memmap:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.length)


class ShardedTokens(NDArrayOperatorsMixin):
    """The ids of several files as one read-only array. A slice is a view; any other use reads what it spans."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards, self._ends = list(shards), np.cumsum([shard.length for shard in shards])
        self._span = range(self._ends[-1])
        self._open: dict[int, np.memmap] = {}
        self.dtype = np.result_type(*{shard.dtype for shard in shards})

    def __len__(self) -> int:
        return len(self._span)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.step in (None, 1):
            view = object.__new__(ShardedTokens)
            vars(view).update(vars(self), _span=self._span[index])
            return view
        if isinstance(index, int | np.integer):
            position = range(len(self))[index]
            return np.asarray(self[position : position + 1])[0]
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        ids, done = np.empty(len(self), dtype or self.dtype), 0
        while done < len(ids):
            position = self._span.start + done
            index = int(self._ends.searchsorted(position, "right"))
            if index not in self._open:
                if len(self._open) == _MAX_OPEN:
                    self._open.popitem()
                self._open[index] = self._shards[index].map()
            part = self._open[index][position - self._ends[index] :][: len(ids) - done]
            ids[done : done + len(part)] = part
            done += len(part)
        return ids

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        arrays = (np.asarray(value) if isinstance(value, ShardedTokens) else value for value in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


Tokens = np.ndarray | ShardedTokens
