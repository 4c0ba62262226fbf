"""A file's content in blocks, decompressed if need be. Compression is told by content, not by name."""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

from mhc.errors import UsageError, require

BLOCK_BYTES = 2**20
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
}

# Told how many bytes of the stored file have been read so far.
Progress = Callable[[int], object]


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    """`path` for reading, with the system's errors as messages that name it."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error


def compression_of(path: Path) -> str | None:
    if path.suffix.lower() == ".bin":  # Bare ids can spell any signature: gzip's is GPT-2's token 35615.
        return None
    with opened(path) as file:
        head = file.read(16)
    if len(head) < 4 and path.suffix.lower() in COMPRESSED_SUFFIXES:  # What a failed download leaves.
        raise UsageError(f"{path} is cut off: it is too short to be an archive. Download or copy it again")
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head)), None)


def read_blocks(path: Path, progress: Progress = lambda position: None) -> Iterator[bytes]:
    """The content, in blocks of `BLOCK_BYTES` but for the last."""
    compression = compression_of(path)
    with opened(path) as file:
        plain = iter(partial(file.read, BLOCK_BYTES), b"")
        for block in _decompressed(path, file, compression) if compression else plain:
            progress(file.tell())
            yield block


def _decompressed(path: Path, file: BufferedReader, compression: str) -> Iterator[bytes]:
    """An archive is a run of frames, and each must be whole.

    The libraries' own readers take a cut-off zstd frame, or a damaged bzip2 or xz one, for the file's end.
    """
    new_frame, damage = _decompressor(compression)
    frame, pending = None, bytearray()
    while sip := file.read(256):  # Small sips bound the memory: four bytes of zstd can stand for 128 KiB.
        while sip := sip if frame else sip.lstrip(b"\0"):  # Zeros may pad a frame.
            frame = frame or new_frame()
            try:
                pending += frame.decompress(sip)
            except damage as error:
                raise UsageError(
                    f"{path} is a damaged {compression} archive ({error}). Download or copy it again"
                ) from error
            sip, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
            while len(pending) >= BLOCK_BYTES:
                yield bytes(pending[:BLOCK_BYTES])
                del pending[:BLOCK_BYTES]
    if frame:
        raise UsageError(f"{path} is cut off: the {compression} archive is truncated. Download or copy it again")
    if pending:
        yield bytes(pending)


def _decompressor(compression: str) -> tuple[Callable[[], Any], type[Exception]]:
    """What makes the decompressor of one frame, and what that raises for damaged data."""
    # Imported late, as Python can be built without bz2 and lzma.
    if compression == "bzip2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if compression == "xz":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    if compression == "zstd":
        zstandard = require("zstandard", "data")
        # The window that `zstd --long=31` writes.
        return zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj, zstandard.ZstdError
    return partial(zlib.decompressobj, 16 + zlib.MAX_WBITS), zlib.error
