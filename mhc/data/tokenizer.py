"""Tokenizers: UTF-8 bytes, or any of the `tokenizers` library; and storing them with a run."""

import copy
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from mhc.data import vocabulary
from mhc.data.tokenizer_config import FILE_PATTERNS, Declared, read_declared, read_object, read_text
from mhc.data.vocabulary import END_TOKEN
from mhc.errors import UsageError, require
from mhc.files import atomic_write

# Version 1 has no declarations and no prefix, and a library tokenizer of that version parses special tokens.
STATE_VERSION = 2
STATE_FILE = "mhc-tokenizer.json"
DEFINITION_FILE = "tokenizer.json"
SPECIAL_TOKEN_MODES = ("auto", "text", "parse")


class Tokenizer(ABC):
    """Text to ids below `vocab_size`, and back.

    Attributes:
        end_id: The token between documents.
        start_id: The declared start token, if there is one.
        prefix: The ids that open every document and prompt: the start token, if the source adds it to a text.
        special_ids: Those that stand for no text.
        special_tokens: What a special token spelt out in a text means: see `reading`.
        declared: The source's tokenizer config, chat templates and generation config.
    """

    name: str
    vocab_size: int
    end_id: int
    special_ids: frozenset[int]
    start_id: int | None = None
    prefix: tuple[int, ...] = ()
    special_tokens = "auto"
    declared = Declared()

    @property
    def separator(self) -> tuple[int, ...]:
        """The ids between two documents."""
        return self.prefix if self.prefix[:1] == (self.end_id,) else (self.end_id, *self.prefix)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a generation: the declared ones, and the end token."""
        return list(dict.fromkeys([*self.declared.ids("eos_token_id"), self.end_id]))

    def reading(self, special_tokens: str) -> Self:
        """A copy that takes a special token spelt out in a text as `text`, or as that token (`parse`).

        `auto` is `text`, except that `check_text` refuses what may be a separator.
        """
        if special_tokens not in SPECIAL_TOKEN_MODES:
            raise UsageError(f"special_tokens must be one of {', '.join(SPECIAL_TOKEN_MODES)}, not {special_tokens!r}")
        other = copy.copy(self)
        other.special_tokens = special_tokens
        return other

    def check_text(self, text: str, *, record: bool) -> None:  # noqa: B027 (bytes are never in doubt)
        """Refuse a record, or a part of a plain file, in which the end token may be meant as a separator."""

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no start or end token added."""
        return self.encode_batch([text])[0].tolist()

    def prompt_ids(self, text: str) -> list[int]:
        """The ids of a text that opens a document: `prefix`, unless the text spells it out, and then its own."""
        ids = self.encode(text)
        return ids if tuple(ids[: len(self.prefix)]) == self.prefix else [*self.prefix, *ids]

    def token_id(self, token: str) -> int | None:
        """The id of a special token."""
        return self.end_id if token == END_TOKEN else None

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """An array of ids for each text."""

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """For each special token, the text that gives it in `encode_marked`."""
        return vocabulary.placeholders([END_TOKEN])

    @abstractmethod
    def encode_marked(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and the characters [ids, 2] that they span. Only a placeholder gives a special token."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. What is not valid text becomes U+FFFD."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """All that decides the ids of a corpus, as plain data. It is part of the token cache's keys."""

    def state(self) -> dict[str, Any]:
        """The whole tokenizer as plain data, for `tokenizer_from_state`."""
        state = self.identity() | {"name": self.name}
        return state if self.declared == Declared() else state | {"declared": asdict(self.declared)}

    def record(self) -> dict[str, Any]:
        """The part of `state` that Hugging Face's files have no place for."""
        return {key: value for key, value in self.state().items() if key not in ("definition", "declared")}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files that `tokenizer_from_folder` reads. All but mhc-tokenizer.json are Hugging Face's."""
        files = self.declared.files() | {STATE_FILE: json.dumps(self.record(), indent=2) + "\n"}
        if definition := self.identity().get("definition"):
            files[DEFINITION_FILE] = definition
        for name, content in files.items():
            with atomic_write(Path(folder, name)) as partial:
                partial.write_bytes(content.encode())


class ByteTokenizer(Tokenizer):
    """Ids 0-255 are the UTF-8 bytes, and 256 stands between documents."""

    name = "bytes"
    vocab_size = 257
    end_id = 256
    special_ids = frozenset([end_id])

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self.special_tokens != "parse":
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        # 0xFF is never valid UTF-8.
        marked = (np.frombuffer(text.encode().replace(END_TOKEN.encode(), b"\xff"), np.uint8) for text in texts)
        return [ids.astype(np.uint16) + (ids == 0xFF) for ids in marked]

    def encode_marked(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        mark, encoded = self.placeholders[END_TOKEN], []
        for text in texts:
            ids = np.frombuffer(text.encode().replace(mark.encode(), b"\xff"), np.uint8).astype(np.uint32)
            widths = np.where(ids == 0xFF, len(mark), 1)
            ends = np.cumsum(widths * ((ids & 0xC0) != 0x80))  # A character's later bytes begin with the bits 10.
            encoded.append((ids + (ids == 0xFF), np.stack([ends - widths, ends], 1)))
        return encoded

    def decode(self, ids: Iterable[int]) -> str:
        # A model's vocabulary may be larger than ours.
        shown = (
            bytes([i]) if 0 <= i < 256 else END_TOKEN.encode() if i == self.end_id else b"\xff" for i in map(int, ids)
        )
        return b"".join(shown).decode(errors="replace")

    def identity(self) -> dict[str, Any]:
        identity = {"version": 1, "kind": "bytes", "name": ""}
        return identity | {"version": 2, "special_tokens": "parse"} if self.special_tokens == "parse" else identity


class LibraryTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library, from the text of its tokenizer.json."""

    def __init__(
        self, name: str, definition: str, end_id: int, prefix: Sequence[int] = (), declared: Declared | None = None
    ) -> None:
        inner = self._inner = vocabulary.parse(name, definition)
        self.name, self.end_id, self.prefix, self.declared = name, end_id, tuple(prefix), declared or Declared()
        self.vocab_size = max(vocabulary.size(inner), end_id + 1)
        start = self.declared.token("bos_token")
        starts = [*prefix, *([inner.token_to_id(start)] if start else self.declared.ids("bos_token_id"))]
        self.start_id = next(iter(starts), None)
        self.unknown_id = vocabulary.unknown_id(inner, json.loads(definition))
        if self.unknown_id == end_id:  # As in GPT-2's family, where nothing is ever unknown.
            self.unknown_id = None
        self.special_ids = frozenset({*vocabulary.special_ids(inner), *self.separator} - {self.unknown_id})

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """A special token that is a single character is that character's only id, and has none."""
        tokens = (self._inner.id_to_token(id) for id in {*self.special_ids, self.unknown_id} - {None})
        return vocabulary.placeholders(sorted(token for token in tokens if token is not None and len(token) > 1))

    @cached_property
    def _for_text(self) -> Any:
        """The tokenizer without its special tokens, and without the post-processor, which may trim offsets."""
        definition = vocabulary.without_tokens(json.loads(self._inner.to_str()), self.placeholders)
        return vocabulary.parse(self.name, json.dumps(definition | {"post_processor": None}))

    def check_text(self, text: str, *, record: bool) -> None:
        end = self._inner.id_to_token(self.end_id) if self.special_tokens == "auto" else None
        if end is None or len(end) == 1 or end not in text:
            return
        if tag := re.fullmatch(r"</(\w+)>", end):  # In `was <s>12</s>`, it is markup within a line.
            text = re.sub(rf"(?m)(?<!^)(?<!{end})(?<!{end} )<{tag[1]}>.*?{end}", "-", text)
        if text.strip().startswith(end) or text.strip().endswith(end) if record else end in text:
            raise UsageError(
                f"the text spells out {end}, the end token of {self.name}: if it separates documents there, set "
                "data.special_tokens=parse (--special-tokens parse); if it is ordinary text, data.special_tokens=text"
            )

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        inner = self._inner if self.special_tokens == "parse" else self._for_text
        return [np.array(encoding.ids, np.uint32) for encoding in self._encodings(inner.encode_batch_fast, texts)]

    def encode_marked(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encodings = self._encodings(self._for_text.encode_batch, texts)
        return [(np.array(one.ids, np.uint32), np.array(one.offsets).reshape(-1, 2)) for one in encodings]

    def _encodings(self, encode: Callable[..., list[Any]], texts: Sequence[str]) -> list[Any]:
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:
            raise UsageError(f"the tokenizer {self.name} cannot encode this text: {error}") from error

    def decode(self, ids: Iterable[int]) -> str:
        return self._inner.decode([int(i) for i in ids], skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def identity(self) -> dict[str, Any]:
        identity = {"version": 1, "kind": "tokenizers", "name": "", "end_id": self.end_id}
        if self.prefix or self.special_tokens != "parse":
            identity |= {"version": 2, "prefix": list(self.prefix), "special_tokens": self.special_tokens}
        return identity | {"definition": self._inner.to_str()}


def load_tokenizer(spec: str | os.PathLike[str]) -> Tokenizer:
    """`"bytes"`, a hub name, a tokenizer.json or its folder; or the tokenizer of an export."""
    name = os.fspath(spec)
    if name == "bytes":
        return ByteTokenizer()
    path = Path(os.path.expanduser(name))
    in_export = path.suffix in (".safetensors", ".onnx") or path.name in ("config.json", STATE_FILE, DEFINITION_FILE)
    if in_export and _stored_record(path.parent) is not None:
        path = path.parent
    is_local = os.path.isfile(path) or name.lower().endswith(".json") or name.startswith((".", "/", "~"))
    if not (is_local or os.path.isfile(path / DEFINITION_FILE) or _stored_record(path) is not None):
        path = _download(name)
    if _stored_record(path) is not None:
        return tokenizer_from_folder(path)
    return _from_source(name, path / DEFINITION_FILE if os.path.isdir(path) else path)


def tokenizer_from_state(state: Mapping[str, Any]) -> Tokenizer:
    """The inverse of `Tokenizer.state`. It needs no file and no network."""
    with suppress(TypeError):
        match state:
            case {"version": 1 | 2, "kind": "bytes"}:
                tokenizer = ByteTokenizer().reading(state.get("special_tokens", "auto"))
                tokenizer.declared = Declared(**state.get("declared", {}))
                return tokenizer
            case {"version": 1 | 2, "kind": "tokenizers", "name": name, "end_id": int(end), "definition": str(text)}:
                prefix, declared = state.get("prefix", ()), Declared(**state.get("declared", {}))
                return LibraryTokenizer(name, text, end, prefix, declared).reading(state.get("special_tokens", "parse"))
            case {"version": int(version)} if version > STATE_VERSION:
                raise UsageError(
                    f"the stored tokenizer has format version {version}, and this mhc reads up to "
                    f"{STATE_VERSION}: upgrade mhc"
                )
    raise UsageError(f"the stored tokenizer is damaged: {str(state)[:100]}")


def tokenizer_from_folder(folder: str | os.PathLike[str]) -> Tokenizer:
    """The inverse of `Tokenizer.save`. It also opens an export for transformers."""
    folder = Path(folder)
    state = _stored_record(folder)
    if state is None:
        raise UsageError(f"cannot read the tokenizer {folder / STATE_FILE}: there is no such file")
    if state.get("kind") == "bytes" and _has_added_tokens(folder / DEFINITION_FILE):
        state = {"special_tokens": "auto"} | state | {"kind": "tokenizers", "name": str(folder), "end_id": 256}
    if state.get("kind") == "tokenizers":
        state["definition"] = read_text(folder / DEFINITION_FILE)
    return tokenizer_from_state(state | {"declared": asdict(read_declared(folder))})


def _from_source(name: str, file: Path) -> Tokenizer:
    """A tokenizer.json, with what its folder declares. Under another name, the folder need not be its own."""
    text, declared = read_text(file), read_declared(file.parent) if file.name == DEFINITION_FILE else Declared()
    inner, definition = vocabulary.parse(name, text), json.loads(text)
    try:
        vocabulary.add_declared_tokens(inner, declared)
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"the tokenizer_config.json of {name} is damaged: {error}") from error
    end_id = vocabulary.find_end_id(name, inner, definition, declared)
    prefix, _ = vocabulary.added_around(definition.get("post_processor"))
    return LibraryTokenizer(name, inner.to_str(), end_id, prefix, declared)


def _download(name: str) -> Path:
    hub = require("huggingface_hub", "data")
    try:
        folder = hub.snapshot_download(name, allow_patterns=[DEFINITION_FILE, STATE_FILE, *FILE_PATTERNS])
    except Exception as error:  # The hub's client has many kinds, and they change between versions.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"no tokenizer {name!r}: it is not a file, and the Hugging Face hub did not give it ({reason}). "
            "Use 'bytes', a hub name such as distilbert/distilgpt2, or the path of a tokenizer.json, a run or an export"
        ) from error
    return Path(folder)


def _stored_record(folder: Path) -> dict[str, Any] | None:
    """An export for transformers has it in its config, where `save_pretrained` keeps it."""
    if os.path.isfile(folder / STATE_FILE):
        return read_object(folder / STATE_FILE)
    with suppress(UsageError):
        record = read_object(folder / "config.json").get("mhc_tokenizer")
        return record if isinstance(record, dict) else None
    return None


def _has_added_tokens(file: Path) -> bool:
    """Whether the tokenizer.json that stands for `bytes` has been given tokens beside its end token."""
    return os.path.isfile(file) and len(read_object(file).get("added_tokens", ())) > 1
