"""From files of conversations to an entry of the token cache.

An entry is the conversations' ids as uint32, one after another, with three flags in the top bits. So its checksum and
its SHA-256 cover the targets too.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mhc.data.cache import Block, Corpus
from mhc.data.chat.records import read_conversation
from mhc.data.chat.targets import Rendered, encode_answers, left_out, render_answers
from mhc.data.chat.template import ChatTemplate, with_chat_template
from mhc.data.corpus import Tracked, cached_corpus
from mhc.data.duplicates import distinct_files
from mhc.data.reader import Reader
from mhc.data.rows import OPENS_CONVERSATION, OPENS_SEQUENCE, TARGET
from mhc.data.sources import Source
from mhc.data.tokenizer import Tokenizer

# Part of the cache's keys. Raise it when some conversation gives other ids or targets.
CHAT_VERSION = 1
_BATCH_CHARS = 2**19


def prepare_chat(
    path: Source,
    tokenizer: Tokenizer,
    *,
    chat_template: str | None = None,
    encoding: str | None = None,
    progress: bool = True,
) -> Corpus:
    """As `prepare`, for conversations. `chat_template` is as `data.chat_template`."""
    reader = Reader(encoding=encoding, format="chat")
    template = ChatTemplate(with_chat_template(tokenizer, chat_template))
    (files,), _ = distinct_files([path], [], reader)
    return read_chat_corpus(files, reader, template, progress)


def read_chat_corpus(files: list[Path], reader: Reader, template: ChatTemplate, progress: bool) -> Corpus:
    """The conversations of `files`, as `distinct_files` gives them. Each counts as a document."""
    options = ["chat", CHAT_VERSION, template.identity(), reader.encoding]
    return cached_corpus(files, reader, options, 2**32, progress, lambda each: _blocks(each, reader, template))


def _blocks(files: Tracked, reader: Reader, template: ChatTemplate) -> Iterator[Block]:
    missing: dict[str, int] = {}

    def render(record: dict[str, Any]) -> list[Rendered]:
        conversation = read_conversation(record)
        sequences = render_answers(template, conversation)
        for kind in left_out(template, conversation, sequences):
            missing[kind] = missing.get(kind, 0) + 1
        return sequences

    batch, size = [], 0
    for file, advance in files:
        for sequences in reader.records(file, advance, render):
            batch.append(sequences)
            size += sum(len(sequence.text) for sequence in sequences)
            if size >= _BATCH_CHARS:
                yield _block(batch, template)
                batch, size = [], 0
    if batch:
        yield _block(batch, template)
    for kind, count in sorted(missing.items()):
        warnings.warn(
            f"the chat template leaves out the {kind} of {count:,} conversations; data.chat_template sets another",
            stacklevel=2,
        )


def _block(conversations: list[list[Rendered]], template: ChatTemplate) -> Block:
    sequences = [sequence for conversation in conversations for sequence in conversation]
    first = (index == 0 for conversation in conversations for index in range(len(conversation)))
    parts = []
    for (ids, targets), opens in zip(encode_answers(template.tokenizer, sequences), first, strict=True):
        flagged = ids.astype(np.uint32) | targets * TARGET
        flagged[0] |= OPENS_SEQUENCE | OPENS_CONVERSATION if opens else OPENS_SEQUENCE
        parts.append(flagged)
    return np.concatenate(parts), len(conversations)
