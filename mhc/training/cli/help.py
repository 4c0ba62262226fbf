"""`mhc train --help`: the presets, and each key with its default and its help."""

import json
import shutil
import textwrap
from collections.abc import Iterator, Mapping

from mhc import fields
from mhc.config.schema import Config, CustomConfig, PretrainedConfig
from mhc.fields import Key
from mhc.models.config import TransformerConfig
from mhc.training.presets import config_dir

USAGE = """\
usage: mhc train [GROUP=PRESET ...] [KEY=VALUE ...]

Train a language model with mHC and MoE layers.

  -m KEY=A,B        sweep over values
  --cfg job         print the config that the presets and keys come to
  --config-dir DIR  also look for presets in DIR
  --hydra-help      list Hydra's other options"""
INDENT = 36


def help_text() -> str:
    groups = sorted(path for path in config_dir().iterdir() if path.is_dir())
    presets = [_entry(f"{path.name}=", ", ".join(sorted(f.stem for f in path.glob("*.yaml")))) for path in groups]
    run = {name: key for name, key in fields.keys_of(Config).items() if name != "model"}
    parts = {
        "Presets": presets,
        "Keys, with their defaults": _entries(run),
        "The reference model": _entries(fields.keys_of(TransformerConfig, "model.")),
        "With model=pretrained": _entries(fields.keys_of(PretrainedConfig, "model.")),
        "With model=custom, where other keys go to your class": _entries(fields.keys_of(CustomConfig, "model.")),
    }
    return "\n\n".join([USAGE, *("\n".join([f"{title}:", *lines]) for title, lines in parts.items())])


def _entries(keys: Mapping[str, Key]) -> Iterator[str]:
    for name, key in keys.items():
        plain = isinstance(key.default, str) and key.default.isprintable()
        yield _entry(f"{name}={key.default if plain else json.dumps(key.default, separators=(',', ':'))}", key.help)


def _entry(head: str, text: str) -> str:
    width = max(shutil.get_terminal_size((120, 0)).columns, 2 * INDENT)
    head, body = f"  {head}", textwrap.fill(text, width, initial_indent=" " * INDENT, subsequent_indent=" " * INDENT)
    return head + body[len(head) :] if len(head) + 2 <= INDENT else f"{head}\n{body}"
