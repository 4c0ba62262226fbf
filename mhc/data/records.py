"""The records of a JSON, CSV or Parquet file: the text of each, or all of it."""

import csv
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, product
from pathlib import Path
from typing import IO, Any, TypeVar

from mhc.data.chat.records import is_chat
from mhc.data.compression import BLOCK_BYTES, Progress, read_blocks, unpacked
from mhc.data.text import MAX_RECORD_CHARS
from mhc.errors import UsageError, require
from mhc.files import cache_dir

# Between records: white space (RFC 7464's separator too), commas, joined files' BOMs, DOS's end mark.
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
# Objects become tuples of pairs, so that a doubled key shows. `int` would refuse very long numbers.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float)
_WHOLE_DECODER = json.JSONDecoder(parse_constant=lambda name: None)  # pandas writes a missing value as NaN.
_HEADER_LINES = 100
_HEADER_CHARS = 2**20
_BAD_ROW = ". The file is cut off, or a cell with a separator, a quote or a line end is not quoted; fix the row"
_CHAT_REMEDY = "these are chat records: set data.format=chat (--format chat)"
T = TypeVar("T")


def json_texts(path: Path, chunks: Iterator[str], field: str) -> Iterator[str]:
    def text(record: Any) -> str:
        if not isinstance(record, tuple):
            raise ValueError(f'found {record!r:.40}, where a record such as {{"{field}": "..."}} should be')
        return _checked_text(record[_find_field([name for name, _ in record], field)][1], field)

    return _json_values(path, chunks, _DECODER, text)


def json_records(path: Path, chunks: Iterator[str], read: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """`read` of each record. Its `ValueError` is given the record's place."""

    def checked(record: Any) -> T:
        if not isinstance(record, dict):
            raise ValueError(f'found {record!r:.40}, where a record such as {{"messages": [...]}} should be')
        return read(record)

    return _json_values(path, chunks, _WHOLE_DECODER, checked)


def _json_values(path: Path, chunks: Iterator[str], decoder: json.JSONDecoder, read: Callable[[Any], T]) -> Iterator[T]:
    """Records may be one to a line, spread over lines, or the items of an array."""
    buffer, start, line, in_array = "", 0, 1, False
    with _located(lambda: f"{path}, line {line}"):
        while True:
            end = _BETWEEN.match(buffer, start).end()  # type: ignore[union-attr]
            line, start = line + buffer.count("\n", start, end), end
            if buffer.startswith("]" if in_array else "[", start):
                start, in_array = start + 1, not in_array
                continue
            try:
                record, end = decoder.raw_decode(buffer, start)
            except json.JSONDecodeError as error:  # The record may go on in the next chunk.
                fits = len(buffer) - start <= MAX_RECORD_CHARS
                if fits and (chunk := next(chunks, "")):
                    buffer, start = buffer[start:] + chunk, 0
                    continue
                if start == len(buffer) and not in_array:
                    return
                fault = "is cut off" if fits else f"is past the limit of {MAX_RECORD_CHARS:,} characters"
                near = buffer[max(error.pos - 30, start) : error.pos + 30]
                raise ValueError(f"the record is not valid JSON or {fault}, near {near!r}; fix or remove it") from None
            yield read(record)
            line, start = line + buffer.count("\n", start, end), end


def table_texts(path: Path, lines: Iterator[str], field: str, always_quoted: bool = True) -> Iterator[str]:
    """The column `field` of a CSV or TSV file. Empty rows, and the header when it comes again, are skipped.

    Many writers of TSV quote nothing. Without `always_quoted`, a row that may as well be several is refused.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = (line.rstrip("\x1a") for line in lines)
    head = list(islice(lines, _HEADER_LINES))
    if not any(map(str.strip, head)):
        return
    above, dialect = _find_header(path, head, field)
    rows, line = csv.reader(chain(head[above:], lines), strict=True, **dialect), above + 1
    separator = dialect["delimiter"]
    with _located(lambda: f"{path}, line {line}"):
        header = next(rows)
        column, width = _find_field(header, field), _filled(header)
        fewest = max(column + 1, min(width, 2))
        line += rows.line_num
        for row in rows:
            last = above + rows.line_num
            if _filled(row) and [cell.lstrip("\ufeff") for cell in row] != header:
                if len(row) < fewest or _filled(row) > len(header):
                    raise csv.Error(f"the row has {len(row)} cells and the header has {len(header)}")
                if last > line and not always_quoted and _may_be_rows(row, separator, width, fewest):
                    raise ValueError(
                        f"a cell opens with a quote that closes on line {last}, so these lines may be one row or "
                        "several. If the file's cells are quoted, name it *.csv; if not, save it as JSON Lines"
                    )
                yield row[column]
            line = last + 1


def _may_be_rows(row: list[str], separator: str, width: int, fewest: int) -> bool:
    """Whether each line of `row` has the cells of a row: the header's `width`, unless rows are short here."""
    cells = width if len(row) >= width else fewest
    return all(line.count(separator) + 1 >= cells for line in separator.join(row).split("\n") if line.strip())


def parquet_texts(path: Path, field: str, progress: Progress) -> Iterator[str]:
    def text(record: dict[str, Any]) -> str:
        (value,) = record.values()
        return _checked_text(value.decode() if isinstance(value, bytes) else value, field)

    return _parquet_rows(path, progress, lambda names: [names[_find_field(names, field)]], text)


def parquet_records(
    path: Path, keys: Sequence[str], progress: Progress, read: Callable[[dict[str, Any]], T]
) -> Iterator[T]:
    """As `json_records`. Of a chat file, only the columns `keys` are read."""

    def columns(names: list[str]) -> list[str]:
        return [name for name in names if name.strip().casefold() in keys] if is_chat(names) else names

    return _parquet_rows(path, progress, columns, lambda row: read({key: _without_nulls(row[key]) for key in row}))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column every key that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parquet_rows(
    path: Path, progress: Progress, columns: Callable[[list[str]], list[str]], read: Callable[[dict[str, Any]], T]
) -> Iterator[T]:
    parquet, row = require("pyarrow.parquet", "data"), 1
    with unpacked(path) as (content, stored), ExitStack() as stack:
        file: IO[bytes] = stored
        if content is not stored:  # Parquet is read from its end. The temporary folder may be in memory.
            file = stack.enter_context(tempfile.TemporaryFile(dir=cache_dir()))
            file.writelines(read_blocks(path))
        # Without a buffer size, or with pre-buffering, a whole row group is read at once.
        table = parquet.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True)
        names = table.schema_arrow.names
        with _located(lambda: f"{path}, row {row}"):
            for batch in table.iter_batches(16, columns=columns(names), use_threads=False):
                progress(stored.tell())
                for record in batch.to_pylist():
                    yield read(record)
                    row += 1


@contextmanager
def _located(place: Callable[[], str]) -> Iterator[None]:
    """Put the place in the file before the message of a bad record."""
    try:
        yield
    except UsageError:
        raise
    except (ValueError, RecursionError, csv.Error) as error:
        if str(error).startswith("field larger"):
            raise UsageError(
                f"{place()}: a cell is past the limit of {MAX_RECORD_CHARS:,} characters, or its quote never closes; "
                "fix the row, or save that text as a file of its own"
            ) from None
        raise UsageError(f"{place()}: {error}{_BAD_ROW if isinstance(error, csv.Error) else ''}") from None


def _find_header(path: Path, lines: list[str], field: str) -> tuple[int, dict[str, Any]]:
    """The line that has `field` for a cell, and the dialect in which it does. What is above it is a title."""
    found: dict[int, tuple[int, dict[str, Any]]] = {}
    for (index, line), separator in product(enumerate(lines), ",;\t|"):
        cells = next(csv.reader([line[:_HEADER_CHARS]], delimiter=separator, skipinitialspace=True), [])
        if _matches(cells, field):
            # A table of one column has no separator, so its cells may hold any of them.
            dialect = {"delimiter": separator if cells[1:] else "\0", "skipinitialspace": f"{separator} " in line}
            found.setdefault(index, (sum(map(bool, cells)), dialect))
    if not found:
        raise UsageError(
            f"{path} has no column {field!r}: it begins {''.join(lines).strip()[:100]!r}. Set data.text_field to the "
            "column with the text, or name the file *.txt to train on all of it"
        )
    (first, (width, dialect)), *others = found.items()
    for index, (cells_below, below) in others:  # A title may be the field's name, alone or in a phrase.
        if width == 1 < cells_below and not "".join(lines[first + 1 : index]).strip(",;|\t\n "):
            return index, below
        if cells_below > 1 and (width == 1 or dialect["skipinitialspace"] > below["skipinitialspace"]):
            raise UsageError(f"{path}: line {first + 1} or line {index + 1} may be the header; remove the other")
    return first, dialect


def _filled(row: list[str]) -> int:
    """The number of cells, up to the last that is not blank."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _matches(names: Sequence[str], field: str) -> list[int]:
    """The exact name if it is there, or else those that differ only in letter case or padding."""
    return [index for index, name in enumerate(names) if name == field] or [
        index for index, name in enumerate(names) if name.strip("\ufeff").strip().casefold() == field.casefold()
    ]


def _find_field(names: Sequence[str], field: str) -> int:
    found = _matches(names, field)
    if not found:
        there = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
        remedy = _CHAT_REMEDY if is_chat(list(names)) else "set data.text_field to the one with the text"
        raise ValueError(f"the field {field!r} is missing (it has {there}); {remedy}")
    if len(found) > 1:
        there = " and ".join(repr(names[index]) for index in found[:2])
        raise ValueError(f"data.text_field={field} matches both {there}; keep one, or give its exact name")
    return found[0]


def _checked_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        shown = "null" if value is None else f"{value!r:.40}"
        remedy = (
            _CHAT_REMEDY if isinstance(value, list) and is_chat([field]) else "fix the record, or set data.text_field"
        )
        raise ValueError(f"the field {field!r} is {shown}, not a string; {remedy}")
    value.encode()  # JSON can spell half of a surrogate pair, which is no character.
    return value
