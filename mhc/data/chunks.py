"""Tokenising documents of any length in bounded memory.

A long document is cut into pieces. Each piece is encoded behind the last characters before its cut, its lead,
whose own ids are then dropped: a tokenizer that marks the start of a text marks the lead. A cut is taken only
where the text after it leaves the lead's ids unchanged, so the pieces give the ids of the whole.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from mhc.data.cache import Block
from mhc.data.tokenizer import LibraryTokenizer, Tokenizer
from mhc.errors import UsageError

PIECE_CHARS = 2**15
_SEARCH_CHARS = 2**12
_LEAD_CHARS = 2**8
# A batch is encoded on all cores, at some hundred bytes of memory a token.
_BATCH_CHARS = 2**19
_BATCH_PIECES = 2**12
# Best first: between words, at white space, at a word's end, anywhere.
_PLACES = [re.compile(place) for place in (r"(?<=\w) \w", r"(?<=\S)\s", r"(?<=\w)\W", r"(?s).")]
_TRIES = 16


class _Piece(NamedTuple):
    text: str
    begins_document: bool
    lead: str = ""


def tokenize(documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> Iterator[Block]:
    """The ids of documents, each given in chunks, with the separator between those that are not empty."""
    pieces = (piece for chunks in documents for piece in _pieces(chunks, tokenizer))
    prefix, begun = np.array(tokenizer.prefix, np.uint32), False
    end = np.array(tokenizer.separator[: len(tokenizer.separator) - len(prefix)], np.uint32)
    unknown, characters = 0, set[str]()
    for batch in _batches(pieces):
        parts = []
        for piece, ids in zip(batch, tokenizer.encode_batch([p.lead + p.text for p in batch]), strict=True):
            if piece.begins_document and begun:
                parts.append(end)
            if piece.begins_document and len(prefix) and not np.array_equal(ids[: len(prefix)], prefix):
                parts.append(prefix)
            parts.append(_without_lead(piece, ids, tokenizer) if piece.lead else ids)
            begun = True
        block = np.concatenate(parts)
        if isinstance(tokenizer, LibraryTokenizer):
            characters.update(*(piece.text for piece in batch))
            if tokenizer.unknown_id is not None:
                unknown += int(np.count_nonzero(block == tokenizer.unknown_id))
        yield block, sum(piece.begins_document for piece in batch)
    _warn_of_losses(tokenizer, unknown, characters)


def _pieces(chunks: Iterable[str], tokenizer: Tokenizer) -> Iterator[_Piece]:
    text, lead, first = "", "", True
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > PIECE_CHARS + _SEARCH_CHARS + _LEAD_CHARS:
            cut, next_lead = _find_cut(text, start + PIECE_CHARS, tokenizer)
            yield _Piece(text[start:cut], first, lead)
            start, lead, first = cut, next_lead, False
        text = text[start:]
    if text:
        yield _Piece(text, first, lead)


def _find_cut(text: str, earliest: int, tokenizer: Tokenizer) -> tuple[int, str]:
    """Where to cut, and the next piece's lead."""
    found = (islice(place.finditer(text, earliest, earliest + _SEARCH_CHARS), _TRIES) for place in _PLACES)
    for cut in (match.start() for match in chain.from_iterable(found)):
        lead = text[cut - _LEAD_CHARS : cut]
        alone, followed = tokenizer.encode(lead), tokenizer.encode(lead + text[cut : cut + _LEAD_CHARS])
        if followed[: len(alone)] == alone:
            return cut, lead
    return earliest, ""


def _without_lead(piece: _Piece, ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    (lead,) = tokenizer.encode_batch([piece.lead])
    if np.array_equal(ids[: len(lead)], lead):
        return ids[len(lead) :]
    return tokenizer.encode_batch([piece.text])[0]  # Distant text moved a token across the cut.


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= _BATCH_CHARS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _warn_of_losses(tokenizer: Tokenizer, unknown: int, characters: set[str]) -> None:
    """A tokenizer turns what it has never seen into an unknown token or, if it has none, into nothing."""
    losses = [f"turned {unknown:,} words or characters into its unknown token"] if unknown else []
    visible = sorted(c for c in characters if not c.isspace() and c != "\ufffd")
    if lost := [c for c in visible if _is_dropped(c, tokenizer)]:
        losses.append(f"dropped {len(lost):,} kinds of character, such as {''.join(lost[:10])!r}")
    if losses:
        warnings.warn(
            f"the tokenizer {tokenizer.name} {' and '.join(losses)}; data.tokenizer=bytes loses nothing",
            stacklevel=2,
        )


def _is_dropped(character: str, tokenizer: Tokenizer) -> bool:
    try:
        return not tokenizer.decode(tokenizer.encode(character)).strip(" \ufffd")
    except UsageError:  # It refuses what it does not know, and it took the words that hold this character.
        return False
