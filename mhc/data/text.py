"""Bytes to text: finding the encoding, evening out line ends, and refusing what is not text."""

import codecs
import io
import re
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from mhc.data.compression import Progress, read_blocks
from mhc.errors import UsageError

_SAMPLE_BYTES = 8192
_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
# Less those that text does hold: backspace, white space, DOS's end mark, escape, record separator.
_CONTROL = re.compile(r"[\x00-\x07\x10-\x19\x1c\x1d\x1f]")
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a binary file (a zip archive or an Office document): unpack it, or save it as text",
    rb".{257}ustar[\x00 ]\s?\x00?(00|\x00)": "a binary file (a tar archive): unpack it and give the folder",
    rb"%PDF-\d": "a binary file (a PDF): extract its text first",
    rb"\{\\rtf1": "rich text (RTF): save it as plain text",
    rb"version https://git-lfs\.": "a Git LFS pointer, not the data: run git lfs pull",
}


def codec_name(encoding: str | None) -> str | None:
    """Python's own name for the user's `encoding`."""
    if encoding is None:
        return None
    try:
        "".encode(str(encoding))
    except LookupError as error:
        raise UsageError(
            f"data.encoding={encoding} is not a text encoding; give one such as cp1252 or shift_jis"
        ) from error
    return codecs.lookup(str(encoding)).name


def read_text(path: Path, encoding: str | None, progress: Progress) -> Iterator[str]:
    """The text in non-empty chunks, without byte-order mark, and with every line end as "\\n"."""
    blocks = read_blocks(path, progress)
    head = next(blocks, b"")
    codec = _choose_codec(path, head[:_SAMPLE_BYTES], encoding)
    decoder = codecs.getincrementaldecoder(codec)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line, begun = 1, False
    for block in chain([head], blocks, [b""]):
        try:
            chunk = line_ends.decode(decoder.decode(block, not block), not block)
        except UnicodeDecodeError as error:
            line += line_ends.decode(error.object[: error.start].decode(codec, "replace"), True).count("\n")
            raise _undecodable(f"{path}, line {line}", error, codec, marked=head.startswith(tuple(_MARKS))) from error
        if (nul := chunk.find("\0")) >= 0:
            line += chunk.count("\n", 0, nul)
            raise UsageError(f"{path}, line {line}: a NUL byte, so the file is binary or damaged; mend or remove it")
        line += chunk.count("\n")
        if chunk := chunk if begun else chunk.lstrip("\ufeff"):
            begun = True
            yield chunk


def _choose_codec(path: Path, sample: bytes, encoding: str | None) -> str:
    for signature, what in _OTHER_FORMATS.items():
        if re.match(signature, sample, re.DOTALL):
            raise UsageError(f"{path} is {what}")
    codec = next((name for mark, name in _MARKS.items() if sample.startswith(mark)), None)
    if codec is None and encoding in _WIDE:
        codec = encoding
    if codec is None and b"\0" in sample:
        codec = next((name for name in _WIDE if _is_mostly_ascii(sample.decode(name, "replace"))), None)
    if codec is None and encoding in ("utf-16", "utf-32"):
        codec = f"{encoding}-le"
    if codec is None and encoding and not encoding.startswith("utf") and _is_utf8_beyond_ascii(path):
        warnings.warn(f"{path} is valid UTF-8, and is read as such in spite of data.encoding={encoding}", stacklevel=2)
        codec = "utf-8"
    codec = codec or encoding or "utf-8"
    if len(_CONTROL.findall(text := sample.decode(codec, "replace"))) > len(text) / 25:
        raise UsageError(
            f"{path} is a binary file, not text. Leave it out, with a glob such as 'folder/*.txt'. "
            "If it holds token ids, name it *.bin; if it is UTF-16, set data.encoding=utf-16-le"
        )
    return codec


def _is_mostly_ascii(text: str) -> bool:
    return not _CONTROL.search(text) and len(text.encode("ascii", "ignore")) > len(text) / 2


def _is_utf8_beyond_ascii(path: Path) -> bool:
    """Text in a legacy encoding is next to never valid UTF-8, so a folder may mix the two."""
    try:
        ascii_chunks = [chunk.isascii() for chunk in codecs.iterdecode(read_blocks(path), "utf-8")]
    except UnicodeDecodeError:
        return False
    return not all(ascii_chunks)


def _undecodable(place: str, error: UnicodeDecodeError, codec: str, marked: bool) -> UsageError:
    if "end of data" in error.reason or "truncated" in error.reason:
        cause = f"the file ends inside a {codec} character, so it is cut off or in another encoding"
    else:
        cause = f"byte 0x{error.object[error.start]:02x} is not valid {codec}"
    if marked:
        return UsageError(f"{place}: {cause}, though its byte-order mark says {codec}. Save the file again")
    return UsageError(
        f"{place}: {cause}. Set data.encoding to the file's encoding, such as data.encoding=cp1252 for "
        "Windows-1252, or leave the file out if it is binary"
    )
