"""What a Hugging Face folder declares beside its tokenizer.json: special tokens, chat templates and generation."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mhc.errors import UsageError

CONFIG_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
FILE_PATTERNS = (
    *(CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE, f"{TEMPLATE_FOLDER}/*.jinja"),
    *("config.json", "special_tokens_map.json", "chat_template.json"),
)
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# transformers saves the arguments of `from_pretrained` too: credentials, and code and files that do not come along.
_NOT_KEPT = ("token", "use_auth_token", "proxies", "auto_map", "name_or_path", "cache_dir", "is_local")


@dataclass(frozen=True)
class Declared:
    """A source's declarations, as plain data.

    Attributes:
        config: Its tokenizer_config.json.
        chat_templates: Jinja sources by name. The usual one is `default`.
        generation: Its generation_config.json, with the token ids of its config.json where that has none.
    """

    config: dict[str, Any] = field(default_factory=dict)
    chat_templates: dict[str, str] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)

    def token(self, role: str) -> str | None:
        """The text of a named token, such as `eos_token`."""
        return token_text(self.config.get(role))

    def ids(self, key: str) -> list[int]:
        """An entry of the generation config that holds no id, one or several."""
        return as_ids(self.generation.get(key))

    def files(self) -> dict[str, str]:
        """The text of each file that `read_declared` reads this from."""
        files = {
            TEMPLATE_FILE if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja": template
            for name, template in self.chat_templates.items()
        }
        contents = {CONFIG_FILE: self.config, GENERATION_FILE: self.generation}
        return files | {name: json.dumps(content, indent=2) + "\n" for name, content in contents.items() if content}

    def __post_init__(self) -> None:
        for name, template in self.chat_templates.items():  # A name becomes that of a file.
            if not (isinstance(name, str) and isinstance(template, str)) or {"/", "\\", "\0"} & set(name):
                raise UsageError(f"the chat template {name!r} must be text, under a name without slashes")


def read_declared(folder: Path) -> Declared:
    """Where two files disagree, the one that transformers follows wins."""
    config = _optional(folder / CONFIG_FILE)
    if "added_tokens_decoder" not in config:
        config |= _optional(folder / "special_tokens_map.json")
    config = {key: value for key, value in config.items() if key not in _NOT_KEPT and not key.endswith("_file")}

    inline = config.pop("chat_template", None) or _optional(folder / "chat_template.json").get("chat_template")
    files = {path.stem: path for path in sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))}
    if os.path.isfile(folder / TEMPLATE_FILE):
        files["default"] = folder / TEMPLATE_FILE
    templates = {name: read_text(path) for name, path in files.items()} or _by_name(inline, folder)

    model = _optional(folder / "config.json")
    model = (model.get("text_config") or {}) | {key: value for key, value in model.items() if value is not None}
    generation = {key: model[key] for key in TOKEN_IDS if as_ids(model.get(key))}
    generation |= {key: value for key, value in _optional(folder / GENERATION_FILE).items() if value is not None}
    return Declared(config, templates, generation)


def token_text(token: Any) -> str | None:
    """A config gives a token as its text, or as an object with flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def as_ids(value: Any) -> list[int]:
    return [id for id in (value if isinstance(value, list) else [value]) if type(id) is int and id >= 0]


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UsageError(f"cannot read the tokenizer {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is a binary file; give the tokenizer's tokenizer.json") from error


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} is damaged: it is not a JSON object")
    return content


def _optional(path: Path) -> dict[str, Any]:
    return read_object(path) if os.path.isfile(path) else {}


def _by_name(templates: Any, folder: Path) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    try:
        return dict(templates) if isinstance(templates, dict) else {t["name"]: t["template"] for t in templates or ()}
    except (KeyError, TypeError) as error:
        raise UsageError(f"{folder / CONFIG_FILE} is damaged: a chat_template lacks its name or its text") from error
