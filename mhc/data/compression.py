"""A file's bytes, unpacked by xopen. An archive that is cut off or damaged is refused."""

import bz2
import lzma
import re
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


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The file's content, and the stored file: one object, unless that is an archive."""
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            head = file.peek()
            if head.startswith(b"version https://git-lfs."):
                raise UsageError(f"{path} is a Git LFS pointer, not the data: run git lfs pull")
            file.raw.name = ""  # type: ignore[attr-defined]  # xopen would go by the name before the content.
            named = "zst" if head[1:4] == b"\x2a\x4d\x18" else None  # xopen misses pzstd's first frame.
            # Bare ids can spell any signature (gzip's is GPT-2's token 35615), and text can begin as bzip2 does.
            bare = suffix == ".bin" or re.match(rb"BZh(?![1-9](1AY&SY|\x17rE8P))", head)
            with file if bare else xopen(file, "rb", threads=0, format=named) as content:
                if content is file and suffix in COMPRESSED_SUFFIXES:
                    raise UsageError(
                        f"{path} is not an archive: it begins {head[:20]!r}. Download or copy it again; if it is "
                        f"unpacked already, drop the {suffix}"
                    )
                if isinstance(content, bz2.BZ2File | lzma.LZMAFile):  # They take a damaged stream for the end.
                    content._buffer.raw._trailing_error = ()  # type: ignore[union-attr]
                yield content, file
    except UsageError:
        raise
    except Exception as error:  # Each decompressor, and Arrow, has errors of its own.
        if isinstance(error, OSError) and error.errno:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        padded = ", or unpack it if zeros pad its end" if suffix in (".bz2", ".xz", ".zst", ".zstd") else ""
        raise UsageError(f"{path} is damaged or cut off ({error}). Download or copy it again{padded}") from error


def read_blocks(path: Path, progress: Progress = lambda position: None) -> Iterator[bytes]:
    """The content, in blocks of `BLOCK_BYTES` but for the last."""
    with unpacked(path) as (content, file):
        while block := content.read(BLOCK_BYTES):
            progress(file.tell())
            yield block
