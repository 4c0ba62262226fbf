"""A file's bytes, unpacked, and its text."""

import bz2
import codecs
import io
import json
import lzma
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from mhc.errors import UsageError

BLOCK_BYTES = 2**20
MAX_RECORD_CHARS = 16_000_000
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a binary file (a zip archive or an Office document): unpack it, or save it as text",
    rb"(?s).{257}ustar[\x00 ]\s?\x00?(00|\x00)": "a binary file (a tar archive): unpack it and give the folder",
    rb"%PDF-\d": "a binary file (a PDF): extract its text first",
    rb"\{\\rtf1": "rich text (RTF): save it as plain text",
}
# Less those that text does hold: backspace, white space, DOS's end mark, escape, record separator.
_CONTROL = re.compile(r"[\x01-\x07\x10-\x19\x1c\x1d\x1f]")
# Any two bytes pass for UTF-16, so one-byte text inside it would be read as Chinese.
_ONE_BYTE_WORDS = re.compile(rb"(?: [a-z]{2,15}[,.]?){4}")
_SWAPPED_LINE_END = "\u0a00"  # No character has this code.
codecs.register_error("mhc.nul", lambda error: ("\0", error.end))

# Told how many bytes of the stored file have been read so far.
Progress = Callable[[int], object]


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The file's content, and the stored file: one object, unless that is an archive."""
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            if file.peek().startswith(b"version https://git-lfs."):
                raise UsageError(f"{path} is a Git LFS pointer, not the data: run git lfs pull")
            file.raw.name = ""  # type: ignore[attr-defined]  # xopen would go by the name before the content.
            named = "zst" if file.peek()[1:4] == b"\x2a\x4d\x18" else None  # xopen misses pzstd's first frame.
            # Bare ids can spell any signature: gzip's is GPT-2's token 35615.
            with file if suffix == ".bin" else xopen(file, "rb", threads=0, format=named) as content:
                if content is file and suffix in COMPRESSED_SUFFIXES:
                    raise UsageError(
                        f"{path} is not an archive: it begins {file.read(20)!r}. Download or copy it again; if it is "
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
        fault = "cut off" if isinstance(error, EOFError) else "damaged or cut off"
        raise UsageError(f"{path} is {fault} ({error}). Download or copy it again") from error


def read_blocks(path: Path, progress: Progress = lambda position: None) -> Iterator[bytes]:
    """The content, in blocks of `BLOCK_BYTES` but for the last."""
    with unpacked(path) as (content, file):
        while block := content.read(BLOCK_BYTES):
            progress(file.tell())
            yield block


def codec_name(encoding: str | None) -> str | None:
    """Python's own name for the user's `encoding`."""
    try:
        return None if encoding is None else codecs.lookup(io.TextIOWrapper(io.BytesIO(), str(encoding)).encoding).name
    except LookupError as error:
        raise UsageError(
            f"data.encoding={encoding} is not a text encoding; give one such as cp1252 or shift_jis"
        ) from error


def read_text(path: Path, encoding: str | None, progress: Progress, by_line: bool = False) -> Iterator[str]:
    """The text in non-empty chunks or lines, without byte-order mark, and with every line end as "\\n"."""
    codec, line, begun = _codec(path, encoding), 1, False
    with unpacked(path) as (content, file), io.TextIOWrapper(content, codec, "mhc.nul") as text:
        while chunk := text.readline(2 * MAX_RECORD_CHARS) if by_line else text.read(BLOCK_BYTES):
            progress(file.tell())
            start = "" if begun else chunk[:8192]
            if "\0" in chunk or len(_CONTROL.findall(start)) > max(len(start) / 25, 8):
                line += chunk.count("\n", 0, max(chunk.find("\0"), 0))
                raise UsageError(
                    f"{path}, line {line}: not {codec} text, so the file is binary, damaged, or in another encoding "
                    "or several. Leave it out, save it as UTF-8, or name its encoding, as in data.encoding=cp1252 "
                    "or data.encoding=utf-16-le"
                )
            if codec.startswith("utf-16") and (
                _SWAPPED_LINE_END in chunk or _ONE_BYTE_WORDS.search(chunk.encode("utf-16-le"))
            ):
                raise UsageError(f"{path} is read as {codec}, and has text in another encoding: save it all as UTF-8")
            line += chunk.count("\n")
            if chunk := chunk if begun else chunk.lstrip("\ufeff"):
                begun = True
                yield chunk


def _codec(path: Path, encoding: str | None) -> str:
    """`encoding` is for the files that do not show themselves to be Unicode."""
    with unpacked(path) as (content, _):
        head = content.read(512)
    for signature, what in _OTHER_FORMATS.items():
        if re.match(signature, head):
            raise UsageError(f"{path} is {what}")
    found = json.detect_encoding(head)
    if found == "utf-8" and head.count(0) > len(head) / 3:  # Unmarked UTF-16 may open with a curly quote.
        found = json.detect_encoding(head[4:])
    if encoding and encoding.endswith(("-le", "-be")) and found not in ("utf-8-sig", "utf-16", "utf-32"):
        return encoding
    if encoding is None or found != "utf-8":
        return found
    if not encoding.startswith("utf") and _is_utf8_beyond_ascii(path):
        warnings.warn(f"{path} is valid UTF-8, and is read as such in spite of data.encoding={encoding}", stacklevel=2)
        return found
    return f"{encoding}-le" if encoding in ("utf-16", "utf-32") else encoding


def _is_utf8_beyond_ascii(path: Path) -> bool:
    try:
        return False in {chunk.isascii() for chunk in codecs.iterdecode(read_blocks(path), "utf-8")}
    except UnicodeDecodeError:
        return False
