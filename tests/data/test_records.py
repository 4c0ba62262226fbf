import gzip
import itertools
import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc.data.records import MAX_RECORD_CHARS, json_texts, parquet_texts
from mhc.errors import MissingExtraError, UsageError

TEXTS = ['Café "one"\nline', "raw \u2028 and \x85 and 😀", "kept \r\n } ] \\"]
RECORDS = [{"id": i, "text": text, "meta": {"text": None, "tags": [1.5]}} for i, text in enumerate(TEXTS)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
PLAIN = "\n".join(LINES) + "\n"
SAVED = {
    "plain": PLAIN,
    "no final line end": PLAIN.rstrip(),
    "BOM": "\ufeff" + PLAIN,
    "UTF-16 and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without BOM": PLAIN.encode("utf-16-be"),
    "blank lines": "\n" + "\n\n \t\n".join(LINES) + "\n\n",
    "key in capitals": PLAIN.replace('"text"', '"Text"'),
    "escapes": "\n".join(map(json.dumps, RECORDS)),
    "joined files with BOMs": "".join(f"\ufeff{line}\n" for line in LINES),
    "joined without line ends": "".join(LINES),
    "indented": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "array": json.dumps(RECORDS, indent=1),
    "commas": ",\n".join(LINES) + ",\n",
    "RFC 7464": "".join(f"\x1e{line}\n" for line in LINES),
    "odd numbers": PLAIN.replace("1.5", "NaN, -Infinity, " + "9" * 5000),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_records_gives_the_same_documents(write, read, small_blocks, form):
    assert read(write("a.jsonl", SAVED[form])) == TEXTS


@pytest.mark.parametrize("name", ["a.JSONL", "a.ndjson", "a.json", "a.jsonl.txt"])
def test_records_are_found_under_any_usual_name(write, read, name):
    assert read(write(name, PLAIN)) == TEXTS


@pytest.mark.parametrize("name", ["part-0000", "a.jsonl (1)"])
def test_records_need_a_suffix_that_says_how_to_read_them(write, read, name):
    with pytest.raises(UsageError, match=r"name it \*\.jsonl or \*\.txt"):
        read(write(name, PLAIN))
    assert read(write("a.txt", PLAIN)) == [PLAIN]


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text('a"\\\n}[,é😀\0')), st.integers(1, 30), st.booleans())
def test_chunk_boundaries_change_nothing(texts, size, escaped):
    saved = "\n".join(json.dumps({"n": -1.5e-7, "text": t, "b": False}, ensure_ascii=escaped) for t in texts)
    chunks = (saved[start : start + size] for start in range(0, len(saved), size))
    assert list(json_texts(Path("a"), chunks, "text")) == texts


def test_the_field_is_chosen_and_its_exact_name_wins(write, read):
    path = write("a.jsonl", '{"Body": "upper", "body": "lower", "text": "other"}')
    assert read(path, text_field="body") == ["lower"]
    assert read(path, text_field="Body") == ["upper"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "unclosed"', "not valid JSON"),
        ("{'text': 'Python'}", "not valid JSON"),
        ("// a comment", "not valid JSON"),
        ('{"body": "x"}', r"'text' is missing \(it has 'body'\); set data.text_field"),
        ('{"text": null}', "is null"),
        ('{"text": 5}', "is 5.0, not a string"),
        ('{"text": ["a"]}', r"is \['a'\], not a string"),
        ('"bare"', "found 'bare'"),
        ('{"text": "a", "text": "b"}', "matches both"),
        ('{"TEXT": "a", "Text": "b"}', "matches both"),
        ('{"text": "\\ud83d"}', "surrogates not allowed"),
    ],
)
def test_a_broken_record_names_its_file_and_line(write, read, small_blocks, record, message):
    content = f"{LINES[0]}\r\n\r\n{LINES[1]}\r\n{record}\r\n{LINES[2]}\r\n"
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 4: .*{message}"):
        read(write("a.jsonl", content))


@pytest.mark.parametrize(
    ("content", "message"), [(PLAIN[:-9], "line 3: .*not valid JSON"), (f"[{LINES[0]},", "cut off")]
)
def test_a_file_cut_off_is_refused(write, read, content, message):
    with pytest.raises(UsageError, match=message):
        read(write("a.json", content))


def test_endless_nesting_is_refused(write, read):
    with pytest.raises(UsageError, match=r"line 1: .*recursion"):
        read(write("a.jsonl", '{"text": "a", "x": ' + "[" * 100_000))


@pytest.mark.parametrize("name", ["package.json.md", "a.jsonl.MD.gz", "notes.csv.md", "a.parquet.txt", "a.bin.md"])
def test_the_last_suffix_says_what_a_file_is(write, read, name):
    content = b"# About this file\n"
    assert read(write(name, gzip.compress(content) if name.endswith("gz") else content)) == [content.decode()]


def test_an_overlong_record_is_refused_without_reading_on():
    chunks = itertools.chain(['{"text": "'], itertools.repeat("a" * 2**20, 100))
    with pytest.raises(UsageError, match=f"line 1: .*limit of {MAX_RECORD_CHARS:,} characters"):
        list(json_texts(Path("a"), chunks, "text"))
    assert len(list(chunks)) >= 100 - 17


def parquet(column, name="text", **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(column)), name: column}), sink, **options)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())], ids=str
)
def test_parquet_gives_its_column_across_row_groups(write, read, kind):
    texts = [f"{text} {i}" for i in range(70) for text in TEXTS]
    assert read(write("a.parquet", parquet(pa.array(texts, kind), "Text", row_group_size=100))) == texts


@pytest.mark.parametrize("rows", [100, 4000])
def test_parquet_is_read_in_bounded_memory_whatever_its_row_groups(write, rows):
    texts = [f"{index:08}" * 1000 for index in range(4000)]  # 32 MB
    options = {"compression": "none", "use_dictionary": False, "write_batch_size": 16}
    path = write("a.parquet", parquet(texts, row_group_size=rows, **options))
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in parquet_texts(path, "text", lambda _: None)) - before < 8e6


def test_parquet_may_be_compressed_or_have_no_suffix(write, read):
    assert read(write("a.parquet.gz", gzip.compress(parquet(TEXTS)))) == TEXTS
    assert read(write("000000_0", parquet(TEXTS, compression="zstd"))) == TEXTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: parquet(TEXTS, "body"), r"'text' is missing \(it has 'id', 'body'\)"),
        (lambda: parquet(["a", "b", None], row_group_size=2), "row 3: the field 'text' is null"),
        (lambda: parquet([1, 2]), "row 1: the field 'text' is 1, not a string"),
        (lambda: parquet([b"a", b"\xff"]), "row 2: 'utf-8' codec can't decode"),
        (lambda: parquet(TEXTS)[:-20], "cut off"),
    ],
)
def test_bad_parquet_names_the_cause(write, read, content, message):
    with pytest.raises(UsageError, match=rf"a\.parquet.*{message}"):
        read(write("a.parquet", content()))


def test_parquet_without_pyarrow_names_the_extra(write, read, monkeypatch):
    path = write("a.parquet", parquet(TEXTS))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(MissingExtraError, match="'data' extra"):
        read(path)
