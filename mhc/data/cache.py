"""The token cache: one file per entry, a header and then the ids, built once and checked if it changes."""

import hashlib
import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock

from mhc.data.shards import Tokens
from mhc.data.stat_cache import private_folder, remembered
from mhc.errors import UsageError
from mhc.files import atomic_write, cache_dir

# Part of every key. Raise it when the layout changes, or the tokens that some file gives.
FORMAT_VERSION = 1
_MAGIC = b"mhctoken"
# Magic, version, bytes per id, documents, SHA-256; then a CRC-32 of the ids followed by those fields.
_FIELDS = struct.Struct("<8sIIQ32s4x")
_HEADER_BYTES = _FIELDS.size + 4

# Some ids, and how many documents begin in them.
Block = tuple[np.ndarray, int]
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Corpus:
    """A tokenised corpus.

    Attributes:
        tokens: A read-only map of uint16 or uint32 ids; for token files, a sequence that slices like one.
        documents: How many there are. A token file without an index counts as one.
        sha256: That of the ids as little-endian uint32.
    """

    tokens: Tokens
    documents: int
    sha256: str


def cached(key: str, vocab_size: int, blocks: Callable[[], Iterable[Block]]) -> Corpus:
    """The entry `key`, built from `blocks()` if it is missing or damaged."""
    id_bytes = 2 if vocab_size <= 2**16 else 4
    return built_once(f"{key}.v{FORMAT_VERSION}.tokens", _open, lambda path: _write(path, id_bytes, blocks()))


def built_once(name: str, read: Callable[[Path], T | None], write: Callable[[Path], T]) -> T:
    """`read` the cache's file `name`, or `write` it if that gives None. Other processes wait for it."""
    folder = cache_dir() / "tokens"
    path = folder / name
    try:
        if found := read(path):
            return found
        private_folder(folder.name)
        with FileLock(path.with_suffix(".lock")):
            if found := read(path):
                return found
            for left_by_a_kill in folder.glob(f".{path.name}.*.partial"):
                left_by_a_kill.unlink()
            return write(path)
    except OSError as error:
        raise UsageError(
            f"cannot write the token cache in {folder} ({error}); make room, or set MHC_CACHE_DIR to a "
            "folder that you can write to"
        ) from error


def _write(path: Path, id_bytes: int, blocks: Iterable[Block]) -> Corpus:
    sha256, crc, documents = hashlib.sha256(), 0, 0
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.seek(_HEADER_BYTES)
        for ids, begun in blocks:
            stored = ids.astype(f"<u{id_bytes}", copy=False).data
            file.write(stored)
            crc = zlib.crc32(stored, crc)
            sha256.update(ids.astype("<u4", copy=False).data)
            documents += begun
        fields = _FIELDS.pack(_MAGIC, FORMAT_VERSION, id_bytes, documents, sha256.digest())
        file.seek(0)
        file.write(fields + zlib.crc32(fields, crc).to_bytes(4, "little"))
    remembered("whole", [path], lambda: True)
    return _map(path)


def _open(path: Path) -> Corpus | None:
    """None if the entry is missing or damaged."""
    if not path.is_file() or path.stat().st_size <= _HEADER_BYTES:
        return None
    return _map(path) if remembered("whole", [path], lambda: _is_whole(path)) else None


def _is_whole(path: Path) -> bool:
    with path.open("rb") as file:
        fields, expected, crc = file.read(_FIELDS.size), int.from_bytes(file.read(4), "little"), 0
        while block := file.read(2**20):  # Not through the map, whose pages would count as our memory.
            crc = zlib.crc32(block, crc)
    return zlib.crc32(fields, crc) == expected


def _map(path: Path) -> Corpus:
    with path.open("rb") as file:
        _, _, id_bytes, documents, sha256 = _FIELDS.unpack(file.read(_FIELDS.size))
    return Corpus(np.memmap(path, f"<u{id_bytes}", "r", _HEADER_BYTES), documents, sha256.hex())
