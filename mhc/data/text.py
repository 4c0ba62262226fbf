"""A file's text, and the refusal of what is not text."""

import codecs
import io
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from mhc.data.compression import BLOCK_BYTES, Progress, read_blocks, unpacked
from mhc.errors import UsageError

MAX_RECORD_CHARS = 16_000_000
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a binary file (a zip archive or an Office document): unpack it, or save it as text",
    rb"(?s).{257}ustar[\x00 ]\s?\x00?(00|\x00)": "a binary file (a tar archive): unpack it and give the folder",
    rb"%PDF-\d": "a binary file (a PDF): extract its text first",
    rb"\{\\rtf1": "rich text (RTF): save it as plain text",
}
# Less those that text does hold: backspace, white space, DOS's end mark, escape, record separator.
_CONTROL = re.compile(r"[\x00-\x07\x10-\x19\x1c\x1d\x1f]")
# Any two bytes pass for UTF-16, so one-byte text inside it would be read as Chinese.
_ONE_BYTE_WORDS = re.compile(rb"(?: [a-z]{2,15}[,.]?){4}")
_ONE_BYTE_OPENING = re.compile(rb"[ -~]{12}|(?:[^\0]{2})*[^\0]\n")  # UTF-16-LE's line ends are at even offsets.
_SWAPPED_LINE_END = "\u0a00"  # No character has this code.
codecs.register_error("mhc.nul", lambda error: ("\0", error.end))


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
            if "\0" in chunk or len(_CONTROL.findall(start)) > len(start) / 25:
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
        head = content.read(8192)
    for signature, what in _OTHER_FORMATS.items():
        if re.match(signature, head):
            raise UsageError(f"{path} is {what}")
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):  # by a byte-order mark
        return marked
    if encoding and encoding.endswith(("-le", "-be")):
        return encoding
    found = _unmarked_form(head, encoding or "utf-8")
    if encoding is None or found != "utf-8":
        return found
    if not encoding.startswith("utf") and _is_utf8_beyond_ascii(path):
        warnings.warn(f"{path} is valid UTF-8, and is read as such in spite of data.encoding={encoding}", stacklevel=2)
        return found
    return f"{encoding}-le" if encoding in ("utf-16", "utf-32") else encoding


def _unmarked_form(head: bytes, narrow: str) -> str:
    """The form of UTF-16 or UTF-32 in which `head` is mostly ASCII, unless it opens with text in `narrow`; or UTF-8."""
    opening = _ONE_BYTE_OPENING.match(head)
    if b"\0" in head and not (opening and not _CONTROL.search(opening[0].decode(narrow, "mhc.nul"))):
        for form in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
            text = head.decode(form, "replace")
            if not _CONTROL.search(text) and len(text.encode("ascii", "ignore")) > len(text) / 2:
                return form
    return "utf-8"


def _is_utf8_beyond_ascii(path: Path) -> bool:
    try:
        return False in {chunk.isascii() for chunk in codecs.iterdecode(read_blocks(path), "utf-8")}
    except UnicodeDecodeError:
        return False
