"""Keeping each file's text in one place: once in training, or else in validation.

Files are compared by what is read from them, so a name, a link, compression, an encoding or a format hides no copy.
"""

import hashlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

import numpy as np

from mhc.data.cache import Corpus
from mhc.data.pretokenized import read_ids
from mhc.data.reader import Reader
from mhc.data.sources import Source, find_files
from mhc.data.stat_cache import remembered
from mhc.errors import UsageError

# Only files that agree in this much are read to their ends.
_HEAD_BYTES = 2**16
# A cut changes the tokens next to it, and a short text may well come twice.
_EDGE_TOKENS, _FEWEST_TOKENS, _MOST_TOKENS = 8, 64, 2**20
_BLOCK_TOKENS = 2**23

Files = list[Path]


def distinct_files(
    sources: Sequence[Source], held_out: Sequence[Source], reader: Reader
) -> tuple[list[Files], list[Files]]:
    """The files of each training source and of each validation set, less the repeats.

    A validation file leaves every source. A file that several sources have stays in the one with the fewest files,
    so a folder inside another is a source of its own. A source with nothing left is refused.
    """
    training, validation = ([find_files(source) for source in group] for group in (sources, held_out))
    for files in training + validation:
        reader.holds_ids(files)
    if reader.version < 3:
        return _as_first_read(training, validation, reader)
    text = _fingerprints(list(dict.fromkeys(file for files in training + validation for file in files)), reader)
    # Where each text is, and why it cannot come again.
    taken: dict[str | None, tuple[Path, str]] = {}
    notes: dict[str, list[str]] = {}

    def claim(files: Files, place: str) -> Files:
        kept, left_out = [], []
        for file in files:
            if text[file] is None or text[file] not in taken:
                taken[text[file]] = file, place
                kept.append(file)
            else:
                first, where = taken[text[file]]
                left_out.append(f"{file} is {'also' if first == file else f'the same text as {first}'} in {where}")
                notes.setdefault(where, []).append(left_out[-1])
        if left_out and not any(text[file] for file in kept):
            raise UsageError(
                f"{left_out[0]}, which leaves {place} nothing to train on. Give each source and validation set its "
                "own text; without data.val_path, the end of a source is held out"
            )
        return kept

    barred: dict[str | None, tuple[Path, str]] = {}
    for number, files in enumerate(validation):  # These may share files with each other.
        validation[number] = claim(files, "data.val_path")
        barred, taken = barred | taken, {}
    taken = barred
    for number in sorted(range(len(training)), key=lambda number: len({text[file] for file in training[number]})):
        training[number] = claim(training[number], f"the source {sources[number]}" if sources[1:] else "the corpus")
    for first, *others in notes.values():
        more = f", as are {len(others):,} more files" if others else ""
        warnings.warn(f"{first}, so the repeat is left out{more}", stacklevel=2)
    return training, validation


def is_passage(part: Corpus, files: Files, whole: Corpus) -> bool:
    """Whether `part`, which was read from `files`, stands in `whole` in one piece, as its head or its tail does."""
    wanted = part.tokens[_EDGE_TOKENS:-_EDGE_TOKENS][:_MOST_TOKENS]
    if not _FEWEST_TOKENS <= len(wanted) <= len(whole.tokens):
        return False

    def search() -> bool:
        dtype = np.promote_types(wanted.dtype, whole.tokens.dtype)
        needle, span = np.asarray(wanted, dtype).tobytes(), _BLOCK_TOKENS + len(wanted)
        blocks = (whole.tokens[start : start + span] for start in range(0, len(whole.tokens), _BLOCK_TOKENS))
        return any(needle in np.asarray(block, dtype).tobytes() for block in blocks)

    return remembered(["passage", part.sha256, whole.sha256], files, search)


def _fingerprints(files: Files, reader: Reader) -> dict[Path, str | None]:
    """Equal for files that give the same documents, and None for those that give none.

    As it opens every file, one that is not what its name says is refused now, and not hours into tokenising.
    """
    indexes = [index.path for index in map(reader.index, files) if index]
    ways = {file: (file.resolve(), reader.kind(file)) for file in files}
    unique = {way: file for file, way in ways.items()}

    def compare() -> list[str | None]:
        found = {way: _digest(file, reader, _HEAD_BYTES) for way, file in unique.items()}
        counts = Counter(found.values())
        found |= {way: _digest(unique[way], reader) for way, head in found.items() if head and counts[head] > 1}
        return [found[ways[file]] for file in files]

    question = ["fingerprints", astuple(reader), [kind for _, kind in ways.values()]]
    return dict(zip(files, remembered(question, files + indexes, compare), strict=True))


def _digest(file: Path, reader: Reader, limit: int = 2**62) -> str | None:
    digest, size = hashlib.sha256(), 0
    for block in _content(file, reader):
        digest.update(block[: limit - size])
        if (size := size + len(block)) >= limit:
            break
    return digest.hexdigest() if size else None


def _content(file: Path, reader: Reader) -> Iterator[bytes]:
    if reader.kind(file) == "ids":
        for ids in read_ids(file, reader.index(file), 2**32, lambda position: None):
            yield ids.astype("<u4").tobytes()
        return
    for document in filter(None, reader.documents(file, lambda position: None)):
        yield from map(str.encode, [document] if isinstance(document, str) else document)
        yield b"\xff"  # Never part of UTF-8.


def _as_first_read(training: list[Files], validation: list[Files], reader: Reader) -> tuple[list[Files], list[Files]]:
    """For the runs of earlier versions: a name counts once, and version 2 left validation files out if it could."""

    def inode(file: Path) -> tuple[int, int]:
        status = file.stat()
        return status.st_dev, status.st_ino

    barred = {inode(file) for files in validation for file in files} if reader.version == 2 else set()
    training = [[file for file in files if inode(file) not in barred] or files for files in training]
    return [list(dict.fromkeys(files)) for files in training], [list(dict.fromkeys(files)) for files in validation]
