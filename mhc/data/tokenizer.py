"""Tokenizers: UTF-8 bytes, or any of the `tokenizers` library; and storing them with a run."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mhc.errors import UsageError, require
from mhc.files import atomic_write

STATE_VERSION = 1
STATE_FILE = "mhc-tokenizer.json"
DEFINITION_FILE = "tokenizer.json"
# In order of preference: a chat model's own end token closes a turn, not a document.
END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
    "</s>",
    "<eos>",
    "<|eos|>",
    "<EOS>",
    "[EOS]",
    "[SEP]",
)


class Tokenizer(ABC):
    """Text to ids below `vocab_size`, and back. `end_id` stands between documents."""

    name: str
    vocab_size: int
    end_id: int

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no start or end token added."""
        return self.encode_batch([text])[0].tolist()

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """An array of ids for each text."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. What is not valid text becomes U+FFFD."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The whole tokenizer as plain strings and ints, for `tokenizer_from_state`."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files that `tokenizer_from_folder` reads; other tools can open the tokenizer.json."""
        state = self.state()
        files = {DEFINITION_FILE: state.pop("definition")} if "definition" in state else {}
        files[STATE_FILE] = json.dumps(state, indent=2) + "\n"
        for name, content in files.items():
            with atomic_write(Path(folder, name)) as partial:
                partial.write_text(content, encoding="utf-8")


class ByteTokenizer(Tokenizer):
    """Ids 0-255 are the UTF-8 bytes, and 256 stands between documents."""

    name = "bytes"
    vocab_size = 257
    end_id = 256

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        # A model's vocabulary may be larger than ours; 0xFF is never valid UTF-8.
        shown = (
            bytes([i]) if 0 <= i < 256 else END_TOKENS[0].encode() if i == self.end_id else b"\xff"
            for i in map(int, ids)
        )
        return b"".join(shown).decode(errors="replace")

    def state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "kind": "bytes", "name": self.name}


class LibraryTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library, from the text of its tokenizer.json."""

    def __init__(self, name: str, definition: str, end_id: int | None = None) -> None:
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
        vocabulary = inner.get_vocab()
        size = max(vocabulary.values(), default=-1) + 1
        if end_id is None:
            end_id = next((vocabulary[token] for token in END_TOKENS if token in vocabulary), size)
            # The library numbers a new token by counting, which gives a taken id if the ids have gaps.
            if end_id == len(vocabulary) == size:
                inner.add_special_tokens([END_TOKENS[0]])
        self.name, self.end_id, self._inner = name, end_id, inner
        self.vocab_size = max(size, end_id + 1)
        model = json.loads(definition)["model"]  # A Unigram model shows its unknown token only here.
        unknown = model.get("unk_token")
        self.unknown_id = inner.token_to_id(unknown) if unknown else model.get("unk_id")
        if self.unknown_id == end_id:  # As in GPT-2's family, where nothing is ever unknown.
            self.unknown_id = None

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise UsageError(f"the tokenizer {self.name} cannot encode this text: {error}") from error
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return self._inner.decode([int(i) for i in ids], skip_special_tokens=False)

    def state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "kind": "tokenizers",
            "name": self.name,
            "end_id": self.end_id,
            "definition": self._inner.to_str(),
        }


def load_tokenizer(spec: str | os.PathLike[str]) -> Tokenizer:
    """`"bytes"`, a hub name, a tokenizer.json or its folder; or the tokenizer of an export."""
    name = os.fspath(spec)
    if name == "bytes":
        return ByteTokenizer()
    path = Path(os.path.expanduser(name))
    in_export = path.suffix in (".safetensors", ".onnx") or path.name in ("config.json", STATE_FILE)
    if in_export and _stored_state(path.parent) is not None:
        path = path.parent
    if _stored_state(path) is not None:
        return tokenizer_from_folder(path)
    if os.path.isfile(path / DEFINITION_FILE):
        path /= DEFINITION_FILE
    if os.path.isfile(path) or name.lower().endswith(".json") or name.startswith((".", "/", "~")):
        return LibraryTokenizer(name, _read(path))
    library = require("tokenizers", "data")
    try:
        definition = library.Tokenizer.from_pretrained(name).to_str()
    except Exception as error:  # The hub's client has many kinds, and they change between versions.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"no tokenizer {name!r}: it is not a file, and the Hugging Face hub did not give it ({reason}). "
            "Use 'bytes', a hub name such as distilbert/distilgpt2, or the path of a tokenizer.json, a run or an export"
        ) from error
    return LibraryTokenizer(name, definition)


def tokenizer_from_state(state: Mapping[str, Any]) -> Tokenizer:
    """The inverse of `Tokenizer.state`. It needs no file and no network."""
    match state:
        case {"version": 1, "kind": "bytes"}:
            return ByteTokenizer()
        case {"version": 1, "kind": "tokenizers", "name": name, "end_id": int(end), "definition": str(text)}:
            return LibraryTokenizer(name, text, end)
        case {"version": int(version)} if version > STATE_VERSION:
            raise UsageError(
                f"the stored tokenizer has format version {version}, and this mhc reads up to "
                f"{STATE_VERSION}: upgrade mhc"
            )
    raise UsageError(f"the stored tokenizer is damaged: {str(state)[:100]}")


def tokenizer_from_folder(folder: str | os.PathLike[str]) -> Tokenizer:
    """The inverse of `Tokenizer.save`. It also opens an export for transformers."""
    state = _stored_state(Path(folder))
    if state is None:
        raise UsageError(f"cannot read the tokenizer {Path(folder, STATE_FILE)}: there is no such file")
    if isinstance(state, dict) and state.get("kind") == "tokenizers":
        state["definition"] = _read(Path(folder, DEFINITION_FILE))
    return tokenizer_from_state(state)


def _stored_state(folder: Path) -> Any:
    """An export for transformers has the state in its config, where `save_pretrained` keeps it."""
    if os.path.isfile(path := folder / STATE_FILE):
        try:
            return json.loads(_read(path))
        except json.JSONDecodeError as error:
            raise UsageError(f"{path} is damaged: {error}") from error
    with suppress(OSError, ValueError, AttributeError):
        return json.loads((folder / "config.json").read_bytes()).get("mhc_tokenizer")
    return None


def _read(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UsageError(f"cannot read the tokenizer {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is a binary file; give the tokenizer's tokenizer.json") from error
