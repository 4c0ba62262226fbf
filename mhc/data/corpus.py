"""From a path to a corpus, and the key that its tokens are cached under."""

import hashlib
import json
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from mhc.data import stat_cache
from mhc.data.cache import Block, Corpus, cached
from mhc.data.chunks import tokenize
from mhc.data.compression import Progress
from mhc.data.duplicates import distinct_files
from mhc.data.pretokenized import id_blocks, in_place
from mhc.data.reader import Reader
from mhc.data.sources import Source
from mhc.data.tokenizer import Tokenizer
from mhc.errors import UsageError

Tracked = Iterable[tuple[Path, Progress]]  # each file, with the function that moves the progress bar


def prepare(
    path: Source,
    tokenizer: Tokenizer,
    *,
    text_field: str = "text",
    encoding: str | None = None,
    progress: bool = True,
    vocab_size: int | None = None,
    exclude: Source = None,
) -> Corpus:
    """The tokens of files, folders or globs, from the cache if it has them. A file's copies are left out.

    Args:
        path: A file, a folder or a glob; a list of those; or None for the default corpus.
        tokenizer: See `load_tokenizer`.
        text_field: The key or column with the text in JSON, CSV, TSV and Parquet.
        encoding: That of the files that have no byte-order mark.
        progress: Whether to show a progress bar.
        vocab_size: The ids of `.bin` files must lie below it. By default it is the tokenizer's.
        exclude: Validation files to leave out, named as `path` is.
    """
    reader = Reader(text_field, encoding)
    (files,), _ = distinct_files([path], [] if exclude is None else [exclude], reader)
    return read_corpus(files, reader, tokenizer, vocab_size, progress)


def read_corpus(
    files: list[Path], reader: Reader, tokenizer: Tokenizer, vocab_size: int | None, progress: bool
) -> Corpus:
    """The tokens of `files`, as `distinct_files` gives them."""
    files = list(dict.fromkeys(files))
    pretokenized = reader.holds_ids(files)
    bound = vocab_size if pretokenized and vocab_size is not None else tokenizer.vocab_size
    if pretokenized and all(file.suffix.lower() == ".bin" for file in files):
        with closing(_tracked(files, "Checking the token ids", progress)) as tracked:
            if corpus := in_place({file: reader.index(file) for file in files}, tracked, bound):
                return corpus
        raise _empty(files)
    if indexed := next(filter(reader.index, files), None):
        raise UsageError(f"{indexed} has an index, so it is read where it lies: unpack the compressed token files")

    options: list = [bound] if pretokenized else [tokenizer.identity(), reader.text_field, reader.encoding]
    if reader.encoding and reader.version >= 3 and not pretokenized:  # Earlier versions let UTF-8 overrule it.
        options.append("strict")

    def read(tracked: Tracked) -> Iterator[Block]:
        if pretokenized:
            return id_blocks(tracked, bound)
        return tokenize(_documents(tracked, reader, tokenizer), tokenizer)

    return cached_corpus(files, reader, options, bound, progress, read)


def cached_corpus(
    files: list[Path],
    reader: Reader,
    options: list,
    bound: int,
    progress: bool,
    read: Callable[[Tracked], Iterator[Block]],
) -> Corpus:
    """The ids below `bound` that `read` gives, cached under the files' contents and `options`."""
    stamps, kinds = stat_cache.stamps(files), [reader.kind(file) for file in files]
    key = stat_cache.remembered([options, kinds], files, lambda: _key(files, kinds, options, progress))

    def blocks() -> Iterator[Block]:
        count = 0
        # Closed here, so that the bar is gone before an error is printed.
        with stat_cache.warnings_kept(key), closing(_tracked(files, "Tokenising", progress)) as tracked:
            for ids, begun in read(tracked):
                count += len(ids)
                yield ids, begun
        if not count:
            raise _empty(files)
        stat_cache.check_unchanged(files, stamps)  # Or these tokens would be cached under another content's key.

    corpus = cached(key, bound, blocks)
    stat_cache.warn_again(key)
    return corpus


def _empty(files: list[Path]) -> UsageError:
    name = f"{files[0]} (with {len(files) - 1:,} more)" if files[1:] else files[0]
    return UsageError(f"the corpus {name} is empty: it gives no tokens. Give files that hold text")


def _key(files: list[Path], kinds: list[str | None], options: list, progress: bool) -> str:
    key = hashlib.sha256(json.dumps(options, sort_keys=True).encode())
    for (file, _), kind in zip(_tracked(files, "Looking in the cache", progress, delay=2), kinds, strict=True):
        try:
            with file.open("rb") as stream:
                key.update(f"{kind} {hashlib.file_digest(stream, 'sha256').hexdigest()}".encode())
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from error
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


def _documents(files: Tracked, reader: Reader, tokenizer: Tokenizer) -> Iterator[Iterable[str]]:
    """Each document as its chunks: a record of a file of records, or a whole text file."""

    def checked(file: Path, text: str, record: bool) -> str:
        try:
            tokenizer.check_text(text, record=record)
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from None
        return text

    plain, with_records = None, False
    for file, advance in files:
        for document in reader.documents(file, advance):
            if isinstance(document, str):
                with_records = True
                yield [checked(file, document, True)]
            else:
                plain = file
                yield (checked(file, chunk, False) for chunk in document)
    if plain and with_records:  # As a data set's README would be.
        warnings.warn(
            f"the corpus has plain text, such as {plain}, beside its records; a glob can leave it out", stacklevel=2
        )
