"""From a path to a corpus of tokens."""

import hashlib
import os
from collections.abc import Iterator

import numpy as np

from mhc.data.cache import Block, Corpus, cached
from mhc.data.sources import find_files
from mhc.data.tokenizer import Tokenizer
from mhc.errors import UsageError


def prepare(
    path: str | os.PathLike[str] | None,
    tokenizer: Tokenizer,
    *,
    text_field: str = "text",
    encoding: str | None = None,
    progress: bool = True,
    vocab_size: int | None = None,
) -> Corpus:
    """Tokenise a file, folder or glob of plain text; None is the standard library's sources."""
    texts = [text for file in find_files(path) if (text := file.read_text(encoding or "utf-8-sig"))]
    if not texts:
        raise UsageError(f"the corpus {path} is empty: it has no text")

    def blocks() -> Iterator[Block]:
        for index, ids in enumerate(tokenizer.encode_batch(texts)):
            if index:
                yield np.array([tokenizer.end_id]), 0
            yield ids, 1

    key = hashlib.sha256(repr((texts, tokenizer.state())).encode()).hexdigest()
    return cached(key, tokenizer.vocab_size, blocks)
