"""How much text a model is scored on, for bits per byte."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from mhc.data.batches import IGNORE_INDEX, Batch
from mhc.data.reader import Reader
from mhc.data.shards import Tokens
from mhc.data.tokenizer import ByteTokenizer, Tokenizer

_BLOCK_TOKENS = 2**18
_CHARACTER_TOKENS = 4  # The most that one character can be split into.
_BROKEN = "\ufffd"


def scored_bytes(tokens: Tokens, tokenizer: Tokenizer, files: list[Path], reader: Reader) -> int:
    """The size in UTF-8 of the text that `tokens[1:]` stand for, which were read from `files`.

    A character counts if it is both in the text and in the decoded ids. So neither what the tokenizer drops or
    does not know counts, nor what its decoder makes up. Special tokens stand for no text.
    """
    if isinstance(tokenizer, ByteTokenizer):
        return sum(int(np.count_nonzero(ids < 256)) for ids in _blocks(tokens[1:]))
    silent: set[int | None] = {tokenizer.end_id, *tokenizer.special_ids, getattr(tokenizer, "unknown_id", None)}
    characters: Counter[str] = Counter()
    for text in _decoded(tokens, tokenizer, silent):
        characters.update(text)
    if not reader.holds_ids(files):
        read: Counter[str] = Counter()
        for file in files:
            for document in reader.documents(file, lambda position: None):
                for chunk in [document] if isinstance(document, str) else document:
                    read.update(chunk)
        characters &= read
    size = sum(len(character.encode()) * count for character, count in characters.items())
    return size if int(tokens[0]) in silent else size - _first_token_bytes(tokens, tokenizer)


def answer_bytes(batch: Batch, tokenizer: Tokenizer) -> int:
    """The size in UTF-8 of the text that a batch of conversations has for targets."""
    silent = {*tokenizer.special_ids, getattr(tokenizer, "unknown_id", None)}
    pairs, size = zip(batch.inputs.flatten().tolist(), batch.targets.flatten().tolist(), strict=True), 0
    for ignored, run in groupby(pairs, lambda pair: pair[1] == IGNORE_INDEX):
        if not ignored:
            (lead, *_), targets = zip(*run, strict=True)  # A decoder may strip a text's first space.
            text = tokenizer.decode([lead, *(token for token in targets if token not in silent)])
            size += len(text.encode()) - len(tokenizer.decode([lead]).encode())
    return size


def _blocks(tokens: Tokens) -> Iterator[np.ndarray]:
    return (np.asarray(tokens[start : start + _BLOCK_TOKENS]) for start in range(0, len(tokens), _BLOCK_TOKENS))


def _decoded(tokens: Tokens, tokenizer: Tokenizer, silent: set[int | None]) -> Iterator[str]:
    """Each document's text, in parts. A decoder may strip a text's first space, so a part is decoded behind a lead."""
    lead: list[int] = []
    held: list[int] = []  # the start of a character that ends in the next block
    for block in _blocks(tokens):
        ends = np.flatnonzero(block == tokenizer.end_id).tolist()
        for start, stop in pairwise([0, *ends, None]):
            ids = held + [token for token in block[start:stop].tolist() if token not in silent]
            whole = len(ids)
            if stop is None:
                cuts = range(whole, max(whole - _CHARACTER_TOKENS, 0), -1)
                whole = next((cut for cut in cuts if not tokenizer.decode(lead + ids[:cut]).endswith(_BROKEN)), 0)
            yield tokenizer.decode(lead + ids[:whole])[len(tokenizer.decode(lead)) :]
            lead, held = (ids[:whole] or lead, ids[whole:]) if stop is None else ([], [])
    yield tokenizer.decode(lead + held)[len(tokenizer.decode(lead)) :]


def _first_token_bytes(tokens: Tokens, tokenizer: Tokenizer) -> int:
    """It may end inside a character, whose other bytes then decode to one U+FFFD each."""
    ids = np.asarray(tokens[: _CHARACTER_TOKENS + 1]).tolist()
    count = next((n for n in range(1, len(ids) + 1) if not tokenizer.decode(ids[:n]).endswith(_BROKEN)), 1)
    return len(tokenizer.decode(ids[:count]).encode()) - len(
        tokenizer.decode(ids[1:count]).replace(_BROKEN, "?").encode()
    )
