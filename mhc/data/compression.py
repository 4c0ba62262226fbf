"""A file's bytes, unpacked by xopen. An archive that is cut off or damaged is refused."""

import bz2
import io
import lzma
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from mhc.errors import UsageError

BLOCK_BYTES = 2**20
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

# Told how many bytes of the stored file have been read so far.
Progress = Callable[[int], object]


class _StoredFile(io.BufferedReader):
    """Knows whether it was read to its end."""

    ended = False

    def read(self, size: int | None = -1) -> bytes:
        content = super().read(size)
        self.ended = not content
        return content


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The file's content, and the stored file: one object, unless that is an archive."""
    suffix = path.suffix.lower()
    try:
        with _StoredFile(io.FileIO(os.fspath(path))) as file:
            if file.peek().startswith(b"version https://git-lfs."):
                raise UsageError(f"{path} is a Git LFS pointer, not the data: run git lfs pull")
            # Bare ids can spell any signature: gzip's is GPT-2's token 35615.
            with file if suffix == ".bin" else xopen(file, "rb", threads=0) as content:
                if suffix in COMPRESSED_SUFFIXES and (content is file or not path.stat().st_size):
                    raise EOFError("it is no archive")
                yield content, file
                # These two take a damaged stream for the end.
                if isinstance(content, bz2.BZ2File | lzma.LZMAFile) and not content.read(1) and not file.ended:
                    raise EOFError("something follows its last whole stream")
    except UsageError:
        raise
    except Exception as error:  # Each decompressor, and Arrow, has errors of its own.
        if isinstance(error, OSError) and error.errno:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        raise UsageError(
            f"{path} is damaged, cut off or not what its name says ({error}). Download or copy it again"
        ) from error


def read_blocks(path: Path, progress: Progress = lambda position: None) -> Iterator[bytes]:
    """The content, in blocks of `BLOCK_BYTES` but for the last."""
    with unpacked(path) as (content, file):
        while block := content.read(BLOCK_BYTES):
            progress(file.tell())
            yield block
