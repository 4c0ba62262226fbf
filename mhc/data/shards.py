"""Token files joined end to end, and read where they lie.

They are read and not mapped: a map of a file that someone cuts kills the process, and one of a file that someone
rewrites gives the new ids.
"""

import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mhc.data.compression import BLOCK_BYTES
from mhc.errors import UsageError


@dataclass
class Shard:
    """`length` ids of `dtype`, which start `offset` bytes into the file `path`.

    Attributes:
        crc: The CRC-32 of those bytes.
        stamp: The file's size, modification time and change time when it last had them.
        starts: A file of int64, with the position of each document, if an index gave them.
    """

    path: Path
    dtype: str
    offset: int
    length: int
    crc: int
    stamp: tuple[int, ...]
    starts: Path | None = None

    def read(self, start: int, stop: int) -> np.ndarray:
        size = np.dtype(self.dtype).itemsize
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * size)
                content = file.read((stop - start) * size)
                status = os.fstat(file.fileno())
                if (stamp := (status.st_size, status.st_mtime_ns, status.st_ctime_ns)) == self.stamp:
                    return np.frombuffer(content, self.dtype)
                crc = 0  # `touch` and `chmod` change the times too.
                file.seek(self.offset)
                while stamp[0] == self.stamp[0] and (block := file.read(BLOCK_BYTES)):
                    crc = zlib.crc32(block, crc)
        except OSError as error:
            raise UsageError(f"cannot read the token file {self.path} any more: {error.strerror}") from error
        if (stamp[0], crc) != (self.stamp[0], self.crc):
            raise UsageError(f"the token file {self.path} was rewritten or cut while in use: put it back, then resume")
        self.stamp = stamp
        return self.read(start, stop)


class ShardedTokens(NDArrayOperatorsMixin):
    """The ids of token files as one read-only array. A slice is a view; any other use reads what it spans."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards, self._ends = list(shards), np.cumsum([shard.length for shard in shards])
        self._span = range(self._ends[-1])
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

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), BLOCK_BYTES):
            yield from np.asarray(self[start : start + BLOCK_BYTES])

    def indexed_documents(self) -> list[int]:
        """The positions at which the files' indexes say that a document starts."""
        found = []
        for shard, start, stop, at in self._parts():
            if shard.starts:
                starts = np.memmap(shard.starts, "<i8", "r")
                found += (starts[starts.searchsorted(start) : starts.searchsorted(stop)] - start + at).tolist()
        return found

    def _parts(self) -> Iterator[tuple[Shard, int, int, int]]:
        """Each shard that this view spans, the start and stop within it, and where that part lies in the view."""
        at = 0
        while at < len(self):
            index = int(self._ends.searchsorted(self._span.start + at, "right"))
            shard = self._shards[index]
            start = self._span.start + at - int(self._ends[index]) + shard.length
            stop = min(shard.length, start + len(self) - at)
            yield shard, start, stop, at
            at += stop - start

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        ids = np.empty(len(self), dtype or self.dtype)
        for shard, start, stop, at in self._parts():
            ids[at : at + stop - start] = shard.read(start, stop)
        return ids

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        arrays = (np.asarray(value) if isinstance(value, ShardedTokens) else value for value in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


Tokens = np.ndarray | ShardedTokens
