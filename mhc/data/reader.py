"""What a file holds, by its suffix, and its documents."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from mhc.data.chat.records import KEYS, read_conversation
from mhc.data.compression import COMPRESSED_SUFFIXES, Progress, unpacked
from mhc.data.pretokenized import Index, find_index
from mhc.data.records import json_records, json_texts, parquet_records, parquet_texts, table_texts
from mhc.data.text import codec_name, read_text
from mhc.errors import UsageError

# A run keeps the version that it began with, so that it resumes on the same tokens.
# 1: tables are plain text, and validation files are trained on.
# 2: a file's copies are read again, a TSV is quoted as a CSV is, an index is ignored, and JSON needs no suffix.
READER_VERSION = 3

_KINDS = {
    ".bin": "ids",
    ".parquet": "parquet",
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "json"),
    ".csv": "columns",
    ".tsv": "tsv",
    **dict.fromkeys([".txt", ".md"], "text"),
}
T = TypeVar("T")


@dataclass
class Reader:
    """Reads files with the options `data.text_field`, `data.encoding` and `data.format`."""

    text_field: str = "text"
    encoding: str | None = None
    version: int = READER_VERSION
    format: str = "text"

    def __post_init__(self) -> None:
        self.text_field, self.encoding = str(self.text_field), codec_name(self.encoding)

    def kind(self, file: Path) -> str | None:
        """What the name says that the file holds, if it says. These words are part of the cache's keys."""
        suffixes = [suffix for suffix in Path(file.name.lower()).suffixes if suffix not in COMPRESSED_SUFFIXES]
        before, last = ["", "", *suffixes][-2:]
        if last == ".txt" and _KINDS.get(before) == "json":  # Notepad saves corpus.jsonl as corpus.jsonl.txt.
            return "json"
        if last in (".csv", ".tsv") and self.version < 3:
            return "table" if self.version == 1 else "columns"
        return _KINDS.get(last)

    def holds_ids(self, files: Iterable[Path]) -> bool:
        """Whether `files` are token files, which they must all be or none."""
        example = {self.kind(file) == "ids": file for file in files}
        if len(example) == 2:
            raise UsageError(
                f"the corpus mixes token files ({example[True]}) with others ({example[False]}); "
                "choose one sort, with a glob such as 'folder/*.bin'"
            )
        return True in example

    def index(self, file: Path) -> Index | None:
        return find_index(file) if self.version >= 3 and self.kind(file) == "ids" else None

    def documents(self, file: Path, progress: Progress) -> Iterator[str | Iterator[str]]:
        """The text of each record; or one iterator, over the chunks of a plain text file that is not empty."""
        kind, field = self.kind(file), self.text_field
        if self.format == "chat":  # As text, by which copies of a file are known.
            yield from self.records(
                file, progress, lambda r: json.dumps(read_conversation(r), sort_keys=True, default=str)
            )
            return
        if kind == "parquet" or (kind is None and _has_parquet_header(file)):
            yield from parquet_texts(file, field, progress)
            return
        chunks = read_text(file, self.encoding, progress, by_line=kind in ("columns", "tsv"))
        if not (first := next(chunks, "")):
            return
        chunks = chain([first], chunks)
        if kind is None and _starts_with_record(file, first, field):
            if self.version >= 3:
                raise UsageError(f"{file} may be records or plain text: name it *.jsonl or *.txt")
            kind = "json"
        if kind is None and _starts_with_chat(file, first):
            remedy = "for chat records, name it *.jsonl and set data.format=chat"
            warnings.warn(f"{file} is read as plain text; {remedy}", stacklevel=2)
        if kind == "json":
            yield from json_texts(file, chunks, field)
        elif kind in ("columns", "tsv"):
            yield from table_texts(file, chunks, field, always_quoted=kind == "columns")
        else:
            yield chunks

    def records(self, file: Path, progress: Progress, read: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        """`read` of each whole record. Its `ValueError` is given the record's file and line."""
        kind = self.kind(file)
        if kind == "parquet" or (kind is None and _has_parquet_header(file)):
            return parquet_records(file, (*KEYS, self.text_field), progress, read)
        if kind != "json":
            raise UsageError(
                f"{file} is not named as a file of chat records is: give *.jsonl, *.json or *.parquet, and leave "
                "other files out with a glob. For plain text, set data.format=text"
            )
        return json_records(file, read_text(file, self.encoding, progress), read)

    def first_keys(self, file: Path) -> list[str]:
        """The keys of a JSON or Parquet file's first record; none for any other file."""
        with suppress(UsageError):
            return next(self.records(file, lambda position: None, list), [])
        return []


def _has_parquet_header(file: Path) -> bool:
    with unpacked(file) as (content, _):
        return content.read(5) == b"PAR1\x15"


def _starts_with_chat(file: Path, chunk: str) -> bool:
    with suppress(UsageError):
        records = json_records(file, iter([chunk]), read_conversation)
        return chunk.lstrip().startswith("{") and bool(next(records, None))
    return False


def _starts_with_record(file: Path, chunk: str, field: str) -> bool:
    with suppress(UsageError):
        return chunk.lstrip().startswith("{") and bool(next(json_texts(file, iter([chunk]), field), ""))
    return False
