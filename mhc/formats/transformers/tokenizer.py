"""A tokenizer as the files that `AutoTokenizer` opens."""

import json
import warnings
from pathlib import Path
from typing import Any

from mhc.data import Tokenizer
from mhc.errors import UsageError, require
from mhc.formats.folders import write_json

END_TOKEN = "<|endoftext|>"
SAMPLE = "It's 12345 words,  or Not:\n\n\tcafe\u0301 \u4e16"


def write_tokenizer(folder: Path, tokenizer: Tokenizer, max_length: int | None) -> None:
    state = tokenizer.state()
    definition = json.loads(state["definition"]) if "definition" in state else _bytes_definition(tokenizer.end_id)
    if (definition["post_processor"] or {}).get("type") != "ByteLevel":
        definition["post_processor"] = None  # It would add start or end tokens, which the model never saw there.
    end = _token(definition, tokenizer.end_id)
    if end is None:
        raise UsageError(
            f"the tokenizer {tokenizer.name} has no token with the end id, {tokenizer.end_id}, which transformers "
            "needs: export in another format"
        )
    tokenizer.save(folder)
    write_json(folder / "tokenizer.json", definition)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # In training, a document follows an end token, and there is no other special token.
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), end),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", config | ({"model_max_length": max_length} if max_length else {}))


def check_opens_alike(folder: Path, tokenizer: Tokenizer) -> None:
    """For some families, such as Qwen2, `AutoTokenizer` splits text the family's way whatever the files say."""
    transformers = require("transformers", "transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if theirs(SAMPLE).input_ids != tokenizer.encode(SAMPLE):
        warnings.warn(
            f"AutoTokenizer opens this export as a {type(theirs).__name__}, which gives other ids than the model was "
            f"trained on, those of {tokenizer.name}: open it with PreTrainedTokenizerFast.from_pretrained",
            stacklevel=2,
        )


def _token(definition: dict[str, Any], wanted: int) -> str | None:
    vocabulary = definition["model"]["vocab"]  # Unigram's is a list of tokens and scores.
    ids = vocabulary if isinstance(vocabulary, dict) else {token: id for id, (token, _) in enumerate(vocabulary)}
    ids = ids | {token["content"]: token["id"] for token in definition["added_tokens"]}
    return next((token for token, id in ids.items() if id == wanted), None)


def _bytes_definition(end_id: int) -> dict[str, Any]:
    """A byte-level BPE with no merges, in which a byte's id is its value."""
    unprintable = [*range(33), *range(127, 161), 173]  # The library spells these with the characters from 256 on.
    spelling = {chr(256 + unprintable.index(byte) if byte in unprintable else byte): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": end_id, "content": END_TOKEN, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": spelling, "merges": []},
    }
