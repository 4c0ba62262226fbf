"""Files of token ids: nanoGPT's bare uint16, and llm.c's with a header."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mhc.data.cache import Block, Corpus
from mhc.data.compression import Progress, read_blocks
from mhc.data.shards import Shard, ShardedTokens
from mhc.data.stat_cache import remembered
from mhc.errors import UsageError

# llm.c's header is 256 int32: magic, version, token count, then zeros.
_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}


def mapped(files: list[Path], tracked: Iterable[tuple[Path, Progress]], vocab_size: int) -> Corpus | None:
    """The ids of uncompressed `files` where they lie, or None if there are none.

    The files are read through `tracked` once, to check and hash them, and not again until they change.
    """

    def scan() -> dict[str, Any]:
        sha256, layouts = hashlib.sha256(), []
        for file, advance in tracked:
            dtype, count = "<u2", 0
            for ids in read_ids(file, vocab_size, advance):
                sha256.update(ids.astype("<u4", copy=False).data)
                dtype, count = ids.dtype.str, count + len(ids)
            layouts.append((dtype, file.stat().st_size - count * np.dtype(dtype).itemsize, count))
        return {"sha256": sha256.hexdigest(), "layouts": layouts}

    found = remembered(["ids", vocab_size], files, scan)
    shards = [Shard(file.resolve(), *layout) for file, layout in zip(files, found["layouts"], strict=True) if layout[2]]
    if not shards:
        return None
    return Corpus(ShardedTokens(shards) if shards[1:] else shards[0].map(), len(shards), found["sha256"])


def id_blocks(tracked: Iterable[tuple[Path, Progress]], vocab_size: int) -> Iterator[Block]:
    """Shards are cut in mid-document and hold their own end tokens, so nothing goes between them."""
    for file, advance in tracked:
        for index, ids in enumerate(read_ids(file, vocab_size, advance)):
            yield ids, int(index == 0)


def read_ids(path: Path, vocab_size: int, progress: Progress) -> Iterator[np.ndarray]:
    """The ids in non-empty blocks, each checked to lie below `vocab_size`."""
    blocks = read_blocks(path, progress)
    head = next(blocks, b"")
    dtype, promised = _layout(path, head)
    count = 0
    for block in chain([head if promised is None else head[_HEADER_BYTES:]], blocks):
        if len(block) % dtype.itemsize:
            raise UsageError(f"{path} ends inside a {dtype.name} token id: it is cut off, or not a token file")
        ids = np.frombuffer(block, dtype)
        if not len(ids):
            continue
        if ids.max() >= vocab_size:
            first = int(np.argmax(ids >= vocab_size))
            raise UsageError(
                f"{path}: token id {ids[first]} at position {count + first} is beyond the vocabulary of "
                f"{vocab_size}. Set data.tokenizer to the one that made the file (distilbert/distilgpt2 has "
                "GPT-2's ids), or raise model.vocab_size"
            )
        count += len(ids)
        yield ids
    if promised not in (None, count):
        raise UsageError(
            f"{path} is cut off or damaged: its header promises {promised:,} tokens, and it holds {count:,}. "
            "Download or copy it again"
        )


def _layout(path: Path, head: bytes) -> tuple[np.dtype, int | None]:
    """The ids' dtype, and their number if there is a header to give it."""
    magic, version, count = (int.from_bytes(head[i : i + 4], "little") for i in (0, 4, 8))
    if dtype := _LLMC_DTYPES.get((magic, version)):
        if len(head) < _HEADER_BYTES:
            raise UsageError(f"{path} is cut off inside its llm.c header. Download or copy it again")
        return np.dtype(dtype), count
    # Any bytes pass for bare ids, so look for what else goes by the name .bin. llm.c's magics are dates.
    if 20240000 < magic < 20300000 and head[256:_HEADER_BYTES] == bytes(_HEADER_BYTES - 256):
        raise UsageError(
            f"{path} has an llm.c header with magic {magic} and version {version}, and those of "
            f"token files are {' or '.join(map(str, _LLMC_DTYPES))}"
        )
    if re.match(rb"PK\x03\x04|\x93NUMPY|\x1f\x8b\x08[\x00\x08]|\x28\xb5\x2f\xfd", head):
        raise UsageError(f"{path} is an archive, a checkpoint or a NumPy file, not bare ids; unpack it or leave it out")
    if re.fullmatch(rb"[\t\n\r -~]{100,}", head):
        raise UsageError(f"{path} holds text, not token ids; give it a name that does not end in .bin")
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    if len(halves) >= 64 and halves[1::2].max() <= 3 and halves[::2].max() > 15:
        raise UsageError(
            f"{path} seems to hold 32- or 64-bit ids, and a .bin without a header must be uint16. "
            "Save it as uint16, or with llm.c's header for uint32"
        )
    return np.dtype("<u2"), None
