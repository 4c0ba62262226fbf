"""Files of token ids: nanoGPT's bare uint16, llm.c's with a header, and Megatron's with an index."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mhc.data.cache import Block, Corpus, built_once
from mhc.data.compression import COMPRESSED_SUFFIXES, Progress, read_blocks
from mhc.data.shards import Shard, ShardedTokens
from mhc.data.stat_cache import remembered, stamps
from mhc.errors import UsageError
from mhc.files import atomic_write

# llm.c's header is 256 int32: magic, version, token count, then zeros.
_LLMC_HEADER_BYTES = 1024
_LLMC_VERSIONS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
# Megatron's is magic, version, dtype, sequences, documents + 1. Then come each sequence's length (int32),
# each sequence's offset in bytes (int64), and each document's first sequence (int64).
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class Index:
    """Megatron's .idx, which gives the dtype and the documents of the .bin beside it."""

    path: Path
    dtype: str
    sequences: int
    documents: int

    def token_count(self) -> int:
        return int(self._array("<i4", 0, self.sequences).sum(dtype=np.int64))

    def starts_file(self) -> Path:
        """A file in the cache with the position of each document's first token, as int64."""

        def write(path: Path) -> Path:
            offsets = self._array("<i8", 4 * self.sequences, self.sequences)
            firsts = self._array("<i8", 12 * self.sequences, self.documents)
            with atomic_write(path) as partial, partial.open("wb") as file:
                for block in np.array_split(firsts, len(firsts) // 2**20 + 1):
                    starts = offsets[block[(block >= 0) & (block < self.sequences)]] // np.dtype(self.dtype).itemsize
                    file.write(starts.astype("<i8").data)
            return path

        name = hashlib.sha256(json.dumps(stamps([self.path])).encode()).hexdigest()
        return built_once(f"{name}.starts", lambda path: path if path.is_file() else None, write)

    def _array(self, dtype: str, offset: int, length: int) -> np.ndarray:
        return np.memmap(self.path, dtype, "r", _INDEX_HEADER.size + offset, length)


def find_index(file: Path) -> Index | None:
    """The index beside a token file, or beside the file that it links to."""
    packed = file.suffix.lower() in COMPRESSED_SUFFIXES
    places = [(name.with_suffix("") if packed else name).with_suffix(".idx") for name in (file, file.resolve())]
    if (path := next(filter(Path.is_file, places), None)) is None:
        return None
    head = next(read_blocks(path), b"").ljust(_INDEX_HEADER.size)
    magic, version, code, sequences, bounds = _INDEX_HEADER.unpack_from(head)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _INDEX_DTYPES:
        raise UsageError(f"{path} is not Megatron's index of integer ids, so {file.name} cannot be read by it")
    if bounds < 1 + bool(sequences) or path.stat().st_size < _INDEX_HEADER.size + 12 * sequences + 8 * bounds:
        raise UsageError(f"{path} is cut off or damaged. Download or copy it again")
    return Index(path, _INDEX_DTYPES[code], sequences, bounds - 1)


def in_place(
    indexes: dict[Path, Index | None], tracked: Iterable[tuple[Path, Progress]], vocab_size: int
) -> Corpus | None:
    """The ids of uncompressed files, the keys of `indexes`, where they lie; or None if there are none.

    The files are read through `tracked` once, to check and hash them, and not again until they change.
    """

    def scan() -> dict[str, Any]:
        sha256, layouts = hashlib.sha256(), []
        for file, advance in tracked:
            dtype, count, crc = "<u2", 0, 0
            for ids in read_ids(file, indexes[file], vocab_size, advance):
                sha256.update(ids.astype("<u4", copy=False).data)
                dtype, count, crc = ids.dtype.str, count + len(ids), zlib.crc32(ids.data, crc)
            layouts.append((dtype, file.stat().st_size - count * np.dtype(dtype).itemsize, count, crc))
        return {"sha256": sha256.hexdigest(), "layouts": layouts}

    files, before = list(indexes), stamps(list(indexes))
    found = remembered(["shards", vocab_size], [*files, *(index.path for index in indexes.values() if index)], scan)
    shards, documents = [], 0
    for index, (path, *stamp), (dtype, offset, count, crc) in zip(
        indexes.values(), before, found["layouts"], strict=True
    ):
        if count:
            starts = index.starts_file() if index else None
            shards.append(Shard(Path(path), dtype, offset, count, crc, tuple(stamp), starts))
            documents += index.documents if index else 1
    return Corpus(ShardedTokens(shards), documents, found["sha256"]) if shards else None


def id_blocks(tracked: Iterable[tuple[Path, Progress]], vocab_size: int) -> Iterator[Block]:
    """Shards are cut in mid-document and hold their own end tokens, so nothing goes between them."""
    for file, advance in tracked:
        for number, ids in enumerate(read_ids(file, None, vocab_size, advance)):
            yield ids, int(number == 0)


def read_ids(path: Path, index: Index | None, vocab_size: int, progress: Progress) -> Iterator[np.ndarray]:
    """The ids in non-empty blocks, each checked to lie below `vocab_size`."""
    blocks = read_blocks(path, progress)
    head = next(blocks, b"")
    dtype, offset, promised = (np.dtype(index.dtype), 0, index.token_count()) if index else _layout(path, head)
    count = 0
    for block in chain([head[offset:]], blocks):
        if len(block) % dtype.itemsize:
            raise UsageError(f"{path} ends inside a {dtype.name} token id: it is cut off, or not a token file")
        ids = np.frombuffer(block, dtype)
        if not len(ids):
            continue
        if ids.max() >= vocab_size or ids.min() < 0:
            first = int(np.argmax((ids >= vocab_size) | (ids < 0)))
            raise UsageError(
                f"{path}: token id {ids[first]} at position {count + first} is beyond the vocabulary of "
                f"{vocab_size}. Set data.tokenizer to the one that made the file (distilbert/distilgpt2 has "
                "GPT-2's ids), or raise model.vocab_size"
            )
        count += len(ids)
        yield ids
    if promised not in (None, count):
        raise UsageError(
            f"{path} is cut off or damaged: its {'index' if index else 'header'} promises {promised:,} tokens, and it "
            f"holds {count:,}. Download or copy it again"
        )


def _layout(path: Path, head: bytes) -> tuple[np.dtype, int, int | None]:
    """The ids' dtype, their offset, and their number if there is a header to give it."""
    magic, version, count = (int.from_bytes(head[i : i + 4], "little") for i in (0, 4, 8))
    if magic in _LLMC_VERSIONS:
        known, dtype = _LLMC_VERSIONS[magic]
        if len(head) < _LLMC_HEADER_BYTES:
            raise UsageError(f"{path} is cut off inside its llm.c header. Download or copy it again")
        if version != known:
            raise UsageError(f"{path} has an llm.c header of version {version}, and only {known} can be read")
        return np.dtype(dtype), _LLMC_HEADER_BYTES, count
    # Wider ids pass every other check as twice as many narrow ones, and would train.
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    if len(halves) >= 64 and halves[1::2].max() <= 3 and halves[::2].max() > 15:
        raise UsageError(
            f"{path} seems to hold 32- or 64-bit ids, and a .bin with no header or index must be uint16. "
            "Put its .idx beside it, or save it as uint16 or with llm.c's header"
        )
    return np.dtype("<u2"), 0, None
