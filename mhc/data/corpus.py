"""From a path to a corpus: which reader takes each file, and the key that the tokens are cached under."""

import hashlib
import json
import re
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from mhc.data import stat_cache
from mhc.data.cache import Block, Corpus, cached
from mhc.data.chunks import tokenize
from mhc.data.compression import COMPRESSED_SUFFIXES, Progress, unpacked
from mhc.data.pretokenized import id_blocks, mapped
from mhc.data.records import json_texts, parquet_texts, table_texts
from mhc.data.sources import Source, find_files, without
from mhc.data.text import codec_name, read_text
from mhc.data.tokenizer import Tokenizer
from mhc.errors import UsageError

_KINDS = {
    ".bin": "ids",
    ".parquet": "parquet",
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "columns"),
    **dict.fromkeys([".txt", ".md"], "text"),
}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')

# Each file, with its kind: a value of `_KINDS`, "table" for columns read as text, or None.
Kinds = dict[Path, str | None]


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
    """The tokens of files, folders or globs, from the cache if it has them.

    Args:
        path: A file, a folder or a glob; a list of those; or None for the default corpus.
        tokenizer: See `load_tokenizer`.
        text_field: The key or column with the text in JSON, CSV, TSV and Parquet.
        encoding: That of the files that are not Unicode.
        progress: Whether to show a progress bar.
        vocab_size: The ids of `.bin` files must lie below it. By default it is the tokenizer's.
        exclude: Validation files to leave out, named as `path` is.
        tables_as_text: Read a CSV or TSV file as one document, separators and all.
    """
    files = find_files(path) if exclude is None else without(find_files(path), exclude)
    kinds = {file: _kind(file, tables_as_text) for file in files}
    field, codec = str(text_field), codec_name(encoding)
    pretokenized = _holds_ids(kinds)
    bound = vocab_size if pretokenized and vocab_size is not None else tokenizer.vocab_size
    empty = UsageError(f"the corpus {path} is empty: it gives no tokens. Give files that hold text")
    if pretokenized and all(file.suffix.lower() == ".bin" for file in files):
        with closing(_tracked(files, "Checking the token ids", progress)) as tracked:
            if corpus := mapped(files, tracked, bound):
                return corpus
        raise empty

    stamps = stat_cache.stamps(files)
    options = [bound] if pretokenized else [tokenizer.state() | {"name": ""}, field, codec]
    key = stat_cache.remembered([options, list(kinds.values())], files, lambda: _key(kinds, options, codec, progress))

    def blocks() -> Iterator[Block]:
        count = 0
        # Closed here, so that the bar is gone before an error is printed.
        with stat_cache.warnings_kept(key), closing(_tracked(files, "Tokenising", progress)) as tracked:
            documents = _documents(tracked, kinds, field, codec)
            for ids, begun in id_blocks(tracked, bound) if pretokenized else tokenize(documents, tokenizer):
                count += len(ids)
                yield ids, begun
        if not count:
            raise empty
        stat_cache.check_unchanged(files, stamps)  # Or these tokens would be cached under another content's key.

    corpus = cached(key, bound, blocks)
    stat_cache.warn_again(key)
    return corpus


def text_bytes(path: Source, *, text_field: str = "text", encoding: str | None = None) -> int | None:
    """The size in UTF-8 of the documents that `prepare` reads, or None if they are token files."""
    with warnings.catch_warnings(action="ignore"):  # `prepare` gives them.
        kinds = {file: _kind(file) for file in find_files(path)}
        if _holds_ids(kinds):
            return None
        documents = _documents(_tracked(list(kinds), "", False), kinds, str(text_field), codec_name(encoding))
        return sum(len(chunk.encode()) for chunk in chain.from_iterable(documents))


def _kind(file: Path, tables_as_text: bool = False) -> str | None:
    """What the name says that the file holds, if it says."""
    suffixes = [suffix for suffix in Path(file.name.lower()).suffixes if suffix not in COMPRESSED_SUFFIXES]
    before, last = ["", "", *suffixes][-2:]
    if last == ".txt" and _KINDS.get(before) == "json":  # Notepad saves corpus.jsonl as corpus.jsonl.txt.
        return "json"
    return "table" if tables_as_text and _KINDS.get(last) == "columns" else _KINDS.get(last)


def _holds_ids(kinds: Kinds) -> bool:
    example = {kind == "ids": file for file, kind in kinds.items()}
    if len(example) == 2:
        raise UsageError(
            f"the corpus mixes token files ({example[True]}) with others ({example[False]}); "
            "choose one sort, with a glob such as 'folder/*.bin'"
        )
    return True in example


def _is_parquet(file: Path, kind: str | None) -> bool:
    with unpacked(file) as (content, _):
        return kind == "parquet" or (kind is None and content.read(5) == b"PAR1\x15")


def _key(kinds: Kinds, options: list, codec: str | None, progress: bool) -> str:
    key = hashlib.sha256(json.dumps(options, sort_keys=True).encode())
    for file, _ in _tracked(list(kinds), "Looking in the cache", progress, delay=2):
        # A file that is not what its name says is refused now, and not hours into tokenising.
        if not _is_parquet(file, kinds[file]) and kinds[file] != "ids":
            with warnings.catch_warnings(action="ignore"):
                next(read_text(file, codec, lambda position: None), "")
        with file.open("rb") as stream:
            key.update(f"{kinds[file]} {hashlib.file_digest(stream, 'sha256').hexdigest()}".encode())
    return key.hexdigest()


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
            advance(size)
            done += size


def _documents(
    files: Iterable[tuple[Path, Progress]], kinds: Kinds, field: str, codec: str | None
) -> Iterator[Iterable[str]]:
    """Each document as its chunks: a record of a file of records, or a whole text file."""
    plain, with_records = None, False
    for file, advance in files:
        kind = kinds[file]
        if _is_parquet(file, kind):
            records = parquet_texts(file, field, advance)
        elif kind == "columns":
            records = table_texts(file, read_text(file, codec, advance, by_line=True), field)
        else:
            rest = read_text(file, codec, advance)
            first = next(rest, "")
            chunks = chain([first] if first else [], rest)
            if kind == "json" or (kind is None and _starts_with_record(file, first, field)):
                records = json_texts(file, chunks, field)
            else:
                if _LOOKS_LIKE_JSON.match(first):
                    warnings.warn(
                        f"{file} is read as plain text, markup and all; to take one field of each record, "
                        "name it *.jsonl",
                        stacklevel=2,
                    )
                plain = file if first else plain
                yield chunks
                continue
        with_records = True
        yield from ([text] for text in records)
    if plain and with_records:  # As a data set's README would be.
        warnings.warn(
            f"the corpus has plain text, such as {plain}, beside its records; a glob can leave it out", stacklevel=2
        )


def _starts_with_record(file: Path, chunk: str, field: str) -> bool:
    with suppress(UsageError):
        return chunk.lstrip().startswith("{") and bool(next(json_texts(file, iter([chunk]), field), ""))
    return False
