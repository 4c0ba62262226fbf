"""Sharded checkpoints as `torch.distributed.checkpoint` writes them, read without its `.metadata`.

That file is a pickle, which could run code. So our header repeats, as plain values, where each piece lies.
"""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """A block of a tensor: a `torch.save` archive at bytes `start` to `start + length` of a `.distcp` file."""

    file: Path
    start: int
    length: int
    shape: Sequence[int]
    dtype: torch.dtype

    def load(self) -> Tensor:
        return torch.load(self._bytes(), map_location="cpu", weights_only=True)

    def verify(self) -> None:
        with zipfile.ZipFile(self._bytes()) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {self.file.name}")

    def _bytes(self) -> io.BytesIO:
        with self.file.open("rb") as file:
            file.seek(self.start)
            return io.BytesIO(file.read(self.length))


def index_of(metadata: Any, results: Sequence[Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """From a save's `Metadata` and each rank's `WriteResult`s: section -> name -> (shape, dtype, pieces).

    A piece is (offsets, sizes, file, start, length).
    """
    places = {(one.index.fqn, tuple(one.index.offset)): one.storage_data for rank in results for one in rank}
    index: dict[str, dict[str, Any]] = {}
    for key, tensor in metadata.state_dict_metadata.items():
        pieces = []
        for chunk in tensor.chunks:
            if chunk.sizes.numel():
                place = places[key, tuple(chunk.offsets)]
                pieces.append((list(chunk.offsets), list(chunk.sizes), place.relative_path, place.offset, place.length))
        section, _, name = key.partition(".")
        index.setdefault(section, {})[name] = (list(tensor.size), tensor.properties.dtype, pieces)
    return index


def pieces_of(folder: Path, dtype: torch.dtype, entries: Sequence[Any]) -> list[tuple[Sequence[int], Piece]]:
    """One tensor's entries of the index, as (offsets, piece). No name leads out of `folder`."""
    return [
        (offsets, Piece(folder / Path(file).name, start, length, sizes, dtype))
        for offsets, sizes, file, start, length in entries
    ]
