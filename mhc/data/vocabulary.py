"""Reading and editing the special tokens of a `tokenizers.Tokenizer`, and of its definition, a tokenizer.json."""

import re
from collections.abc import Collection
from typing import Any

from mhc.data.tokenizer_config import CONFIG_FILE, Declared, token_text
from mhc.errors import UsageError, require

END_TOKEN = "<|endoftext|>"  # for a tokenizer that has none
PLACEHOLDER_MARK = "\ufdd0\0"
PLACEHOLDER = re.compile("\ufdd0\0\\d+\0\ufdd0")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def parse(name: str, definition: str) -> Any:
    library = require("tokenizers", "data")
    try:
        inner = library.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise UsageError(f"{name} is not a tokenizer.json of the tokenizers library: {error}") from error
    # A tokenizer.json can carry settings that cut, pad or randomise what it encodes.
    inner.no_truncation()
    inner.no_padding()
    if getattr(inner.model, "dropout", None):
        inner.model.dropout = None
    return inner


def size(inner: Any) -> int:
    return max(inner.get_vocab().values(), default=-1) + 1


def special_ids(inner: Any) -> set[int]:
    return {id for id, token in inner.get_added_tokens_decoder().items() if token.special}


def unknown_id(inner: Any, definition: dict[str, Any]) -> int | None:
    model = definition["model"]  # A Unigram model shows its unknown token only here.
    return inner.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")


def added_around(processor: dict[str, Any] | None) -> tuple[list[int], list[int]]:
    """The ids that a definition's post-processor puts before a text, and those after it."""
    match processor:
        case {"type": "Sequence", "processors": steps}:
            sides = [added_around(step) for step in steps]
            return [id for before, _ in sides[::-1] for id in before], [id for _, after in sides for id in after]
        case {"cls": [_, first], "sep": [_, last]}:
            return [first], [last]
        case {"single": pieces, "special_tokens": tokens}:
            ids = [tokens[piece["SpecialToken"]["id"]]["ids"] if "SpecialToken" in piece else None for piece in pieces]
            text = ids.index(None)
            return [id for part in ids[:text] for id in part or ()], [id for part in ids[text:] for id in part or ()]
    return [], []


def add_declared_tokens(inner: Any, declared: Declared) -> None:
    """Make added tokens, as transformers does, of those that only the tokenizer's config names."""
    library, config = require("tokenizers", "data"), declared.config
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    named = [value for key, value in config.items() if key.endswith("_token")]
    for extra in (config.get("additional_special_tokens"), config.get("extra_special_tokens")):
        named += extra.values() if isinstance(extra, dict) else extra or []

    tokens = {token.content: token for token in inner.get_added_tokens_decoder().values()}
    changed: dict[str, Any] = {}
    for token in [*(token for _, token in listed), *named]:
        if (text := token_text(token)) and text not in tokens | changed:
            flags = {flag: token[flag] for flag in _FLAGS if flag in token} if isinstance(token, dict) else {}
            changed[text] = library.AddedToken(text, **{"special": True} | flags)
    for text in filter(None, map(token_text, named)):
        if not (token := (tokens | changed)[text]).special:
            token.special, changed[text] = True, token
    inner.add_tokens(list(changed.values()))


def find_end_id(name: str, inner: Any, definition: dict[str, Any], declared: Declared) -> int:
    """The declared end token. If none is, the only special token that can be it; failing any, a new id."""
    before, after = added_around(definition.get("post_processor"))
    if text := declared.token("eos_token"):
        return inner.token_to_id(text)
    if ids := [id for id in declared.ids("eos_token_id") if inner.id_to_token(id) is not None] or after[-1:]:
        return ids[0]
    roles = [
        inner.token_to_id(text) for key in declared.config if key.endswith("_token") and (text := declared.token(key))
    ]
    taken = {*before, *roles, unknown_id(inner, definition), (definition.get("padding") or {}).get("pad_id")}
    free = sorted(special_ids(inner) - taken)
    if len(free) > 1:
        tokens = [inner.id_to_token(id) for id in free]
        raise UsageError(
            f"the tokenizer {name} does not declare which of its special tokens ends a document "
            f"({', '.join(tokens[:6])}{', ...' if tokens[6:] else ''}): give the model's folder or hub name, or put it "
            f'in a folder as tokenizer.json, with a {CONFIG_FILE} that says {{"eos_token": "THAT TOKEN"}}'
        )
    if free:
        return free[0]
    end_id = size(inner)
    # The library numbers a new token by counting, which gives a taken id if the ids have gaps.
    if end_id == len(inner.get_vocab()) and inner.token_to_id(END_TOKEN) is None:
        inner.add_special_tokens([END_TOKEN])
    return end_id


def placeholders(tokens: Collection[str]) -> dict[str, str]:
    """A spelling for each token that no text has."""
    return {token: f"{PLACEHOLDER_MARK}{index}{PLACEHOLDER_MARK[::-1]}" for index, token in enumerate(tokens)}


def without_tokens(definition: dict[str, Any], tokens: Collection[str]) -> dict[str, Any]:
    """A definition under which no text gives one of `tokens`, but only its placeholder. Every id is kept.

    The library's `encode_special_tokens` is not enough: a Unigram or word-level model matches them all the same.
    """
    hidden = placeholders(tokens)
    model = dict(definition["model"])
    added = [
        token | {"content": hidden.get(token["content"], token["content"])} for token in definition["added_tokens"]
    ]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(token, token): id for token, id in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    if "merges" in model:
        mark = model.get("continuing_subword_prefix") or ""
        model["merges"] = [
            [a, b] for a, b in model["merges"] if hidden.keys().isdisjoint((a, b, a + b.removeprefix(mark)))
        ]
    return definition | {"model": model, "added_tokens": added}
