"""The token cache: one file per entry, a header and then the ids, built once and checked on every use."""

import hashlib
import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from mhc.errors import UsageError
from mhc.files import cache_dir, written_whole

# Part of every key. Raise it when the layout changes, or the tokens that some file gives.
FORMAT_VERSION = 1
_MAGIC = b"mhctoken"
# Magic, version, bytes per id, documents, SHA-256; then a CRC-32 of the ids followed by those fields.
_FIELDS = struct.Struct("<8sIIQ32s4x")
_HEADER_BYTES = _FIELDS.size + 4

# Some ids, and how many documents begin in them.
Block = tuple[np.ndarray, int]


@dataclass(frozen=True, eq=False)
class Corpus:
    """`tokens` is a read-only uint16 or uint32 map; `sha256` is that of the ids as little-endian uint32."""

    tokens: np.memmap
    documents: int
    sha256: str


def cached(key: str, vocab_size: int, blocks: Callable[[], Iterable[Block]]) -> Corpus:
    """The entry `key`, built from `blocks()` if it is missing or damaged. Other processes wait for it."""
    folder = cache_dir() / "tokens"
    path = folder / f"{key}.v{FORMAT_VERSION}.tokens"
    try:
        if corpus := _open(path):
            return corpus
        # Tokens are the user's text in another form: keep them private.
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if corpus := _open(path):
                return corpus
            for left_by_a_kill in folder.glob(f".{path.name}.*.partial"):
                left_by_a_kill.unlink()
            return _write(path, 2 if vocab_size <= 2**16 else 4, blocks())
    except OSError as error:
        raise UsageError(
            f"cannot write the token cache in {folder} ({error}); make room, or set MHC_CACHE_DIR to a "
            "folder that you can write to"
        ) from error


def _write(path: Path, id_bytes: int, blocks: Iterable[Block]) -> Corpus:
    sha256, crc, documents = hashlib.sha256(), 0, 0
    with written_whole(path) as partial, partial.open("wb") as file:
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
    return _map(path, fields)


def _open(path: Path) -> Corpus | None:
    """None if the entry is missing or damaged."""
    if not path.is_file() or path.stat().st_size <= _HEADER_BYTES:
        return None
    with path.open("rb") as file:
        fields, expected, crc = file.read(_FIELDS.size), int.from_bytes(file.read(4), "little"), 0
        while block := file.read(2**20):  # Not through the map, whose pages would count as our memory.
            crc = zlib.crc32(block, crc)
    return _map(path, fields) if zlib.crc32(fields, crc) == expected else None


def _map(path: Path, fields: bytes) -> Corpus:
    _, _, id_bytes, documents, sha256 = _FIELDS.unpack(fields)
    return Corpus(np.memmap(path, f"<u{id_bytes}", "r", _HEADER_BYTES), documents, sha256.hex())
