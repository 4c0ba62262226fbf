"""The text of each record of a JSON Lines or Parquet file."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from mhc.data.compression import BLOCK_BYTES, Progress, compression_of, opened, read_blocks
from mhc.errors import UsageError, require
from mhc.files import cache_dir

MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 100

_TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters; split it, or save it as text"
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels; flatten it"
# Between records: white space (RFC 7464's separator too), commas, joined files' BOMs, DOS's end mark.
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
# Objects become tuples of pairs, so that a doubled key shows. `int` would refuse very long numbers.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float)
_KINDS = {type(None): "null", tuple: "an object", dict: "an object", list: "a list", str: "a string"}
_KINDS |= {float: "a number", int: "a number", bool: "true or false"}
_STRINGS = ("string", "large_string")


class _BadRecord(Exception):
    """What is wrong; whoever catches it adds where."""


def json_texts(path: Path, chunks: Iterator[str], field: str) -> Iterator[str]:
    """Records may be one to a line, spread over lines, or the items of an array."""
    buffer, start, line, in_array, ended = "", 0, 1, False, False
    try:
        while True:
            end = _BETWEEN.match(buffer, start).end()  # type: ignore[union-attr]
            line += buffer.count("\n", start, end)
            start = end
            if buffer.startswith("]" if in_array else "[", start):
                start, in_array = start + 1, not in_array
            elif start < len(buffer) and (parsed := _parse(buffer, start, ended)):
                record, end = parsed
                yield _json_text(record, field)
                line += buffer.count("\n", start, end)
                start = end
            elif ended:
                break
            else:
                # Double what is held, so that a long record is parsed only a few times.
                buffer, start = buffer[start:], 0
                wanted = min(2 * len(buffer), MAX_RECORD_CHARS)
                while not ended and len(buffer) <= wanted:
                    chunk = next(chunks, "")
                    buffer, ended = buffer + chunk, not chunk
        if in_array:
            raise _BadRecord("the JSON array is never closed, so the file is cut off; copy it again")
    except _BadRecord as error:
        raise UsageError(f"{path}, line {line}: {error}") from None


def starts_with_record(chunk: str, field: str) -> bool:
    """Whether this text begins like JSON Lines that have `field`."""
    try:
        parsed = _parse(chunk, len(chunk) - len(chunk.lstrip()), True)
        return bool(parsed and _json_text(parsed[0], field))
    except _BadRecord:
        return False


def parquet_texts(path: Path, field: str, progress: Progress) -> Iterator[str]:
    arrow = require("pyarrow", "data")
    row = 1
    with ExitStack() as stack:
        file: IO[bytes]
        if compression_of(path):  # Parquet is read from its end. The temporary folder may be in memory.
            file = stack.enter_context(tempfile.TemporaryFile(dir=cache_dir()))
            file.writelines(read_blocks(path))
        else:
            file = stack.enter_context(opened(path))
        try:
            for value in _column(file, field, path.stat().st_size, progress):
                text = _checked_text(value.decode() if isinstance(value, bytes) else value, field)
                if len(text) > MAX_RECORD_CHARS:
                    raise _BadRecord(_TOO_LONG)
                yield text
                row += 1
        except _BadRecord as error:
            raise UsageError(f"{path}, row {row}: {error}") from None
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{path}, row {row}: {field!r} is binary, not UTF-8 text; check data.text_field"
            ) from error
        except (arrow.ArrowException, OSError) as error:
            raise UsageError(
                f"{path} is cut off, damaged or not a Parquet file ({error}). Download or copy it again"
            ) from error


def _column(file: IO[bytes], field: str, size: int, progress: Progress) -> Iterator[Any]:
    # Without a buffer size, or with pre-buffering, a whole row group is read at once.
    table = require("pyarrow.parquet", "data").ParquetFile(
        file, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    names = table.schema_arrow.names
    columns, done = [names[_find_field(names, field)]], 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = min(max(BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 64)
        for batch in table.iter_batches(rows, [index], columns, use_threads=False):
            column = batch.column(0)
            # As bytes, so that bad UTF-8 is met at its own row.
            yield from (column.cast("large_binary") if column.type in _STRINGS else column).to_pylist()
            done += len(batch)
            progress(size * done // table.metadata.num_rows)


def _parse(buffer: str, start: int, ended: bool) -> tuple[Any, int] | None:
    """The value at `start` and its end, or None if it may go on past the buffer."""
    try:
        value, end = _DECODER.raw_decode(buffer, start)
    except RecursionError:
        raise _BadRecord(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        # The slack covers a word or an escape that the buffer's end has split.
        ran_out = error.msg.startswith("Unterminated string") or error.pos >= len(buffer) - 16
        if ran_out and len(buffer) - start > MAX_RECORD_CHARS:
            raise _BadRecord(_TOO_LONG) from None
        if ran_out and not ended:
            return None
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        if buffer.startswith("\n", error.pos) and "control" in reason:
            reason = "the line ends inside a string"
        near = buffer[max(error.pos - 30, start) : error.pos + 30]
        raise _BadRecord(f"the record is not valid JSON ({reason}, near {near!r}); mend or remove it") from None
    if end - start > MAX_RECORD_CHARS:
        raise _BadRecord(_TOO_LONG)
    return value, end


def _json_text(record: Any, field: str) -> str:
    level = [record]
    for _ in range(MAX_NESTING + 1):
        if not (level := [value for value in level if isinstance(value, tuple | list)]):
            break
        level = [item[1] if isinstance(value, tuple) else item for value in level for item in value]
    else:
        raise _BadRecord(_TOO_DEEP)
    if not isinstance(record, tuple):
        raise _BadRecord(f'found {_KINDS[type(record)]}, where a record such as {{"{field}": "..."}} should be')
    text = _checked_text(record[_find_field([name for name, _ in record], field)][1], field)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise _BadRecord(
            f"{text[error.start]!a} is half of a surrogate pair, not a character; mend or remove it"
        ) from None
    return text


def _find_field(names: Sequence[str], field: str) -> int:
    """The exact name if it is there, or else the one that differs only in letter case or padding."""
    found = [index for index, name in enumerate(names) if name == field] or [
        index for index, name in enumerate(names) if name.strip("\ufeff ").casefold() == field.casefold()
    ]
    if not found:
        there = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
        raise _BadRecord(
            f"the field {field!r} is missing (it has {there}); set data.text_field to the one with the text"
        )
    if len(found) > 1:
        there = " and ".join(repr(names[index]) for index in found[:2])
        raise _BadRecord(f"data.text_field={field} matches both {there}; keep one, or give its exact name")
    return found[0]


def _checked_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        kind = _KINDS.get(type(value), f"a {type(value).__name__}")
        raise _BadRecord(f"the field {field!r} is {kind}, not a string; mend the record, or set data.text_field")
    return value
