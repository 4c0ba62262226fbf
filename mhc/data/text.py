"""A file's text, and the refusal of what is not text."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from mhc.data.compression import BLOCK_BYTES, Progress, unpacked
from mhc.errors import UsageError

MAX_RECORD_CHARS = 16_000_000
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a binary file (a zip archive or an Office document): unpack it, or save it as text",
    rb"(?s).{257}ustar[\x00 ]\s?\x00?(00|\x00)": "a binary file (a tar archive): unpack it and give the folder",
    rb"%PDF-\d": "a binary file (a PDF): extract its text first",
    rb"\{\\rtf1": "rich text (RTF): save it as plain text",
}
# Invalid bytes become a NUL, which is refused with its line.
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
    with unpacked(path) as (content, file):
        text = io.TextIOWrapper(content, codec, "mhc.nul")
        while chunk := text.readline(2 * MAX_RECORD_CHARS) if by_line else text.read(BLOCK_BYTES):
            progress(file.tell())
            if "\0" in chunk:
                line += chunk.count("\n", 0, chunk.find("\0"))
                raise UsageError(
                    f"{path}, line {line}: not {codec} text, so the file is binary, damaged, or in another encoding "
                    "or several. Leave it out, save it as UTF-8, or name its encoding, as in data.encoding=cp1252 "
                    "or data.encoding=utf-16-le"
                )
            line += chunk.count("\n")
            if chunk := chunk if begun else chunk.lstrip("\ufeff"):
                begun = True
                yield chunk


def _codec(path: Path, encoding: str | None) -> str:
    """A byte-order mark names its file's encoding; `encoding` is for the files that have none."""
    with unpacked(path) as (content, _):
        head = content.read(512)
    for signature, what in _OTHER_FORMATS.items():
        if re.match(signature, head):
            raise UsageError(f"{path} is {what}")
    detected = json.detect_encoding(head)
    if encoding is None or detected in ("utf-8-sig", "utf-16", "utf-32"):
        return detected
    return f"{encoding}-le" if encoding in ("utf-16", "utf-32") else encoding  # As Windows means those names.
