"""From a path to a corpus: which reader takes each file, and the key that the tokens are cached under."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from mhc.data.cache import Block, Corpus, cached
from mhc.data.compression import BLOCK_BYTES, COMPRESSED_SUFFIXES, Progress, opened, read_blocks
from mhc.data.pieces import tokenize
from mhc.data.pretokenized import read_ids
from mhc.data.records import json_texts, parquet_texts, starts_with_record
from mhc.data.sources import Source, find_files, without
from mhc.data.text import codec_name, read_text
from mhc.data.tokenizer import Tokenizer
from mhc.errors import UsageError

_KINDS = {
    ".bin": "ids",
    ".parquet": "parquet",
    ".json": "json",
    ".jsonl": "json",
    ".jsonlines": "json",
    ".ndjson": "json",
    ".csv": "table",
    ".tsv": "table",
    ".txt": "text",
    ".md": "text",
}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def prepare(
    path: Source,
    tokenizer: Tokenizer,
    *,
    text_field: str = "text",
    encoding: str | None = None,
    progress: bool = True,
    vocab_size: int | None = None,
    exclude: Source = None,
    tables_as_text: bool = False,
) -> Corpus:
    """The tokens of files, folders or globs, from the cache if it has them. None is the default corpus.

    `text_field` names the text in JSON Lines and Parquet. `encoding` is for files that are not Unicode.
    The ids of `.bin` files must lie below `vocab_size`, by default the tokenizer's.
    """
    files = find_files(path) if exclude is None else without(find_files(path), exclude)
    field, codec = str(text_field), codec_name(encoding)
    pretokenized = _holds_ids(files)
    bound = vocab_size if pretokenized and vocab_size is not None else tokenizer.vocab_size
    stamps = [_stamp(file) for file in files]

    def blocks() -> Iterator[Block]:
        count = 0
        # Closed here, so that the bar is gone before an error is printed.
        with closing(_tracked(files, "Tokenising", progress)) as tracked:
            source = _ids(tracked, bound) if pretokenized else tokenize(_documents(tracked, field, codec), tokenizer)
            for ids, documents in source:
                count += len(ids)
                yield ids, documents
        if not count:
            raise UsageError(f"the corpus {path} is empty: it gives no tokens. Give files that hold text")
        for file, stamp in zip(files, stamps, strict=True):
            if _stamp(file) != stamp:  # These tokens would be cached under another content's key.
                raise UsageError(f"{file} changed while it was being read; try again once it is written")

    options = [bound] if pretokenized else [tokenizer.state() | {"name": ""}, field, codec]
    return cached(_key(files, options, progress), bound, blocks)


def _kind(file: Path) -> str | None:
    """What the name says that the file holds, if it says."""
    suffixes = [suffix for suffix in Path(file.name.lower()).suffixes if suffix not in COMPRESSED_SUFFIXES]
    kinds = [_KINDS.get(suffix) for suffix in suffixes]
    if kinds[-2:] == ["json", "text"]:  # Notepad saves corpus.jsonl as corpus.jsonl.txt.
        return "json"
    return kinds[-1] if kinds else None


def _holds_ids(files: list[Path]) -> bool:
    example = {_kind(file) == "ids": file for file in files}
    if len(example) == 2:
        raise UsageError(
            f"the corpus mixes token files ({example[True]}) with others ({example[False]}); "
            "choose one sort, with a glob such as 'folder/*.bin'"
        )
    return True in example


def _key(files: list[Path], options: list, progress: bool) -> str:
    key = hashlib.sha256(json.dumps(options, sort_keys=True).encode())
    for file, advance in _tracked(files, "Looking in the cache", progress, delay=2):
        content = hashlib.sha256()
        with opened(file) as stream:
            while block := stream.read(BLOCK_BYTES):
                content.update(block)
                advance(stream.tell())
        key.update(f"{_kind(file)} {content.hexdigest()}".encode())
    return key.hexdigest()


def _stamp(file: Path) -> tuple[int, int]:
    with opened(file) as stream:
        status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns


def _tracked(
    files: list[Path], label: str, shown: bool, delay: float = 0
) -> Generator[tuple[Path, Progress], None, None]:
    """Each file, with the function that moves one progress bar over all of them."""
    sizes, done = [file.stat().st_size for file in files], 0
    with tqdm(
        desc=label, total=sum(sizes), unit="B", unit_scale=True, delay=delay, leave=False, disable=not shown
    ) as bar:

        def advance(position: int) -> None:
            bar.update(done + position - bar.n)

        for file, size in zip(files, sizes, strict=True):
            yield file, advance
            done += size


def _ids(files: Iterable[tuple[Path, Progress]], bound: int) -> Iterator[Block]:
    """Shards are cut in mid-document and hold their own end tokens, so nothing goes between them."""
    for file, advance in files:
        for index, ids in enumerate(read_ids(file, bound, advance)):
            yield ids, int(index == 0)


def _documents(files: Iterable[tuple[Path, Progress]], field: str, codec: str | None) -> Iterator[Iterable[str]]:
    """Each document as its chunks: a record of a file of records, or a whole text file."""
    plain, with_records = None, False
    for file, advance in files:
        kind = _kind(file)
        if kind == "parquet" or (kind is None and next(read_blocks(file), b"").startswith(b"PAR1\x15")):
            records = parquet_texts(file, field, advance)
        else:
            rest = read_text(file, codec, advance)
            first = next(rest, "")
            chunks = chain([first], rest)
            if kind == "json" or (kind is None and starts_with_record(first, field)):
                records = json_texts(file, chunks, field)
            else:
                if kind == "table" or _LOOKS_LIKE_JSON.match(first):
                    warnings.warn(
                        f"{file} is read as plain text, markup and all; to take one field of each record, "
                        "give a .jsonl or .parquet file",
                        stacklevel=2,
                    )
                plain = file if first else plain
                yield chunks
                continue
        with_records = True
        yield from ([text] for text in records)
    if plain and with_records:  # As a data set's README would be.
        warnings.warn(
            f"the corpus has plain text, such as {plain}, beside its records; a glob can leave it out",
            stacklevel=2,
        )
