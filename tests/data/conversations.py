"""Conversations, chat tokenizers, and ways to read batches back."""

import importlib.util
import json
import re
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Tromsø"}}}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside", "parameters": _CITY}}]
_SPECIAL = re.compile(r"<\|[\w/]+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|<\w+_of_\w+>|\[/?[A-Z_]+\]|</assistant>")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def sums(count, first=0):
    """Distinct conversations of one or two turns."""
    turns = [[user(f"{n}+{n}?"), assistant(str(2 * n))] for n in range(first, first + count)]
    return [{"messages": turn + [user("Sure?"), assistant("Yes")] * (n % 3 == 0)} for n, turn in enumerate(turns)]


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def trl_templates():
    """The real templates that the installed TRL ships, by name."""
    folder = Path(importlib.util.find_spec("trl").submodule_search_locations[0], "chat_templates")
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


def tokenizer_for(template, folder):
    """A small BPE with the template's tags for special tokens. It is also saved in `folder`."""
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<s>", "</s>", *sorted(set(_SPECIAL.findall(template)))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator(["user assistant system First Second answer question\n\n"], trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def sequences(corpus):
    """The ids of each sequence of a chat corpus, and where each of its answers starts and stops."""
    found = []
    for word in corpus.tokens.tolist():
        if word >> 30 & 1:
            found.append([])
        found[-1].append((word % 2**29, word >> 31))
    return [([id for id, _ in pairs], _runs([flag for _, flag in pairs])) for pairs in found]


def _runs(flags):
    runs = [[at for at, _ in run] for flag, run in groupby(enumerate(flags), lambda pair: pair[1]) if flag]
    return [(run[0], run[-1] + 1) for run in runs]


def documents(batch):
    """The inputs and the targets of each document of a batch, without the padding."""
    for row, real in enumerate(batch.mask.sum(1).tolist()):
        numbers = [0] * real if batch.document_ids is None else batch.document_ids[row, :real].tolist()
        for _, run in groupby(range(real), numbers.__getitem__):
            places = list(run)
            yield tuple(batch.inputs[row, places].tolist()), tuple(batch.targets[row, places].tolist())
