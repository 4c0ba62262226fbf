"""Holding out whole conversations, and packing the others into rows, in memory that does not grow with the corpus.

A sequence of n tokens takes n - 1 positions, as its last token is only a target.
"""

import bisect
import hashlib
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mhc.data.batches import MAX_VALIDATION_TOKENS
from mhc.data.cache import Block, Corpus, cached
from mhc.data.rows import OPENS_CONVERSATION, OPENS_SEQUENCE, PackedRows
from mhc.data.sources import Source
from mhc.errors import UsageError

# Part of the cache's keys. A run resumes at a row's number, so a change here must keep the old packing for old runs.
PACKING_VERSION = 1
_SCAN_TOKENS = 2**20
_PACKED_TOGETHER = 2**13  # sequences
_NONE = np.empty(0, np.int64)


class ChatSource(NamedTuple):
    """`val` is None if a part of `corpus` is to be held out."""

    path: Source
    corpus: Corpus
    val_path: Source = None
    val: Corpus | None = None


class _Conversation(NamedTuple):
    digest: int
    bounds: list[int]  # of its sequences, in the corpus

    @property
    def positions(self) -> int:
        return max(stop - start for start, stop in pairwise(self.bounds)) - 1


def split_sources(
    sources: Sequence[ChatSource], val_fraction: float, seq_len: int
) -> list[tuple[PackedRows, PackedRows]]:
    """Each source's rows for training and for validation. No copy of any source's validation data is trained on."""
    held = [_held_out(source, val_fraction, seq_len) for source in sources]
    barred, splits = np.unique(np.concatenate(held)), []
    for source, own in zip(sources, held, strict=True):
        train = pack(source.corpus, seq_len, barred=barred)
        report_too_long(train, source.path, seq_len)
        if not train.count:
            raise UsageError(f"every conversation of {source.path} is also validated on: give it others to train on")
        if source.val is None:
            val = pack(source.corpus, seq_len, only=own)
        else:
            val = pack(source.val, seq_len)
            report_too_long(val, source.val_path, seq_len)
        if repeats := train.held_out - (val.conversations if source.val is None else 0):
            message = f"{repeats:,} conversations of {source.path} are copies of ones that are validated on"
            warnings.warn(f"{message}, and are left out of training", stacklevel=2)
        splits.append((train, val))
    return splits


def report_too_long(rows: PackedRows, path: Source, seq_len: int, key: str = "data.seq_len") -> None:
    total = rows.conversations + rows.held_out + rows.too_long
    message = f"longer than {key}={seq_len}; the longest needs {rows.longest:,}"
    if rows.too_long == total:
        raise UsageError(f"all {total:,} conversations of {path} are {message}. None is ever cut, so raise {key}")
    if rows.too_long:
        warnings.warn(
            f"{rows.too_long:,} of the {total:,} conversations of {path} are left out, as they are {message}",
            stacklevel=2,
        )


def pack(corpus: Corpus, seq_len: int, *, barred: np.ndarray = _NONE, only: np.ndarray | None = None) -> PackedRows:
    """The conversations that fit, less those whose digests are `barred`; or one copy each of `only` those digests."""
    chosen = hashlib.sha256((barred if only is None else only).data).hexdigest()
    key = _key(corpus, "rows", seq_len, chosen, only is None)

    def entries() -> Iterator[Block]:
        """Each sequence's start and stop, row after row; the rows' bounds; and then six counts."""
        wanted = None if only is None else set(only.tolist())
        spans: list[tuple[int, int]] = []
        sizes: list[np.ndarray] = []
        tokens = kept = too_long = held_out = most = 0
        for conversation in _conversations(corpus):
            most = max(most, positions := conversation.positions)
            if positions > seq_len:
                too_long += 1
            elif _has(barred, conversation.digest):
                held_out += 1
            elif wanted is None or conversation.digest in wanted:
                if wanted:
                    wanted.remove(conversation.digest)
                spans += pairwise(conversation.bounds)
                tokens, kept = tokens + conversation.bounds[-1] - conversation.bounds[0], kept + 1
            if len(spans) >= _PACKED_TOGETHER:
                yield _rows_block(spans, seq_len, sizes)
                spans = []
        yield _rows_block(spans, seq_len, sizes)
        end = 0
        yield _words([0])
        for counts in sizes:
            yield _words(ends := end + counts.cumsum(dtype=np.int64))
            end = int(ends[-1])
        yield _words([end, tokens, kept, too_long, held_out, most])

    table = _integers(cached(key, 2**32, entries))
    count, *counts = table[-6:].tolist()
    return PackedRows(np.asarray(corpus.tokens), table[: 2 * count].reshape(-1, 2), table[2 * count : -6], *counts)


def longest(corpus: Corpus) -> int:
    """The least `seq_len` at which every conversation fits."""
    return max(conversation.positions for conversation in _conversations(corpus))


def _rows_block(spans: list[tuple[int, int]], seq_len: int, sizes: list[np.ndarray]) -> Block:
    """Best fit, longest first. It adds to `sizes` how many sequences each of these rows has."""
    rows: list[list[tuple[int, int]]] = []
    room: list[tuple[int, int]] = []  # the free positions and the number of each row, sorted
    for start, stop in sorted(spans, key=lambda span: span[0] - span[1]):
        needed = stop - start - 1
        if (at := bisect.bisect_left(room, (needed, 0))) == len(room):
            room.append((seq_len, len(rows)))
            rows.append([])
        free, row = room.pop(at)
        rows[row].append((start, stop))
        bisect.insort(room, (free - needed, row))
    if rows:
        sizes.append(np.array(list(map(len, rows)), np.uint16))
    return _words([bound for row in rows for span in row for bound in span])


def _held_out(source: ChatSource, val_fraction: float, seq_len: int) -> np.ndarray:
    """The sorted digests of a source's validation conversations."""

    def all_of(corpus: Corpus) -> Iterator[Block]:
        yield _words(np.unique(np.fromiter((each.digest for each in _conversations(corpus)), np.int64)))

    def lowest() -> Iterator[Block]:
        """Those with the lowest digests: a sample of the whole file, however that is sorted."""
        sizes: dict[int, int] = {}
        fitting, most = 0, MAX_VALIDATION_TOKENS // 2
        for each in _conversations(source.corpus):
            if each.positions <= seq_len:
                sizes[each.digest], fitting = each.bounds[-1] - each.bounds[0], fitting + 1
            if len(sizes) > 2 * most:
                sizes = dict(sorted(sizes.items())[:most])
        if len(sizes) < 2:
            report_too_long(pack(source.corpus, seq_len), source.path, seq_len)
            raise UsageError(
                f"{source.path} has only one distinct conversation that fits data.seq_len={seq_len}, and training "
                "and validation need one each: give more, or set data.val_path"
            )
        digests = sorted(sizes)[: min(round(fitting * val_fraction), len(sizes) - 1) or 1]
        within = np.cumsum([sizes[digest] for digest in digests]).searchsorted(MAX_VALIDATION_TOKENS, "right")
        yield _words(digests[: within or 1])

    if (val := source.val) is not None:
        return _integers(cached(_key(val, "digests"), 2**32, lambda: all_of(val)))
    return _integers(cached(_key(source.corpus, "held out", val_fraction, seq_len), 2**32, lowest))


def _conversations(corpus: Corpus) -> Iterator[_Conversation]:
    """Read through the file and not the map, whose pages would count as our memory."""
    tokens = corpus.tokens
    assert isinstance(tokens, np.memmap)
    digest, bounds = hashlib.blake2b(digest_size=8), list[int]()

    def finished(stop: int) -> _Conversation:
        return _Conversation(int.from_bytes(digest.digest(), "little", signed=True), [*bounds, stop])

    for at in range(0, len(tokens), _SCAN_TOKENS):
        block = np.fromfile(Path(str(tokens.filename)), "<u4", _SCAN_TOKENS, offset=tokens.offset + 4 * at)
        opens = np.flatnonzero(block & OPENS_SEQUENCE).tolist()
        digest.update(block[: opens[0] if opens else None].data)
        for start, stop in pairwise([*opens, len(block)]):
            if bounds and block[start] & OPENS_CONVERSATION:
                yield finished(at + start)
                digest, bounds = hashlib.blake2b(digest_size=8), []
            bounds.append(at + start)
            digest.update(block[start:stop].data)
    yield finished(len(tokens))


def _has(digests: np.ndarray, digest: int) -> bool:
    return (at := int(digests.searchsorted(digest))) < len(digests) and bool(digests[at] == digest)


def _key(corpus: Corpus, *question: object) -> str:
    return hashlib.sha256(repr([PACKING_VERSION, corpus.sha256, *question]).encode()).hexdigest()


def _words(values: Sequence[int] | np.ndarray) -> Block:
    """int64 as the cache's uint32."""
    return np.asarray(values, "<i8").view("<u4"), 0


def _integers(entry: Corpus) -> np.ndarray:
    return np.asarray(entry.tokens).view("<i8")
