"""Keeping paths and prose as they were typed. Hydra's grammar reads 2024_01 as a number, and a comma as a sweep."""

import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

LIST_KEYS = ("data.path", "data.val_path")
TEXT_KEYS = (
    *LIST_KEYS,
    *("data.tokenizer", "data.text_field", "data.encoding", "model.name", "sample.prompt"),
    *("run_dir", "resume", "init_from", "hydra.run.dir", "hydra.sweep.dir"),
    *("logger.wandb.name", "logger.wandb.project", "logger.mlflow.run_name", "logger.mlflow.experiment_name"),
)
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# An item of a list or a sweep, between its brackets and commas.
_ITEM = re.compile(rf"\s*(?:{_QUOTED})\s*|(?:\$\{{[^}}]*\}}|\\.|[^\[\],])+")


def as_typed(word: str, sweep: bool) -> str:
    """A word of the command line, with the quotes that make Hydra read a text setting's value as text."""
    key, equals, value = word.partition("=")
    name = key.lstrip("+")
    if not equals or name not in TEXT_KEYS:
        return word
    prose = name == "sample.prompt"
    if prose or not os.path.lexists(os.path.expanduser(value)):
        parsed = _parsed(word)
        if sweep and parsed and parsed.is_sweep_override() and re.match(r"(choice|range|glob|sort|shuffle)\(", value):
            return word
        listed = name in LIST_KEYS and value.startswith("[") and value.endswith("]")
        swept = sweep and "," in value and not (prose and ", " in value and not (parsed and value[0] in "'\""))
        if listed or swept:
            items = f"{key}={_ITEM.sub(lambda item: _item(item[0].strip(), prose), value)}"
            if _parsed(items):
                return items
    return f"{key}={_item(value, prose)}"


def _item(text: str, prose: bool) -> str:
    """Quoted, unless it is null, or the user has quoted it or escaped it in Hydra's way."""
    if text == "null" and not prose:
        return text
    if re.fullmatch(_QUOTED, text) or "\\" in text:
        parsed = _parsed(f"key={text}")
        if parsed and not parsed.is_sweep_override() and isinstance(parsed.value(), str):
            return text
    return QuotedString(text, Quote.single).with_quotes() if text.strip() or prose else text


def _parsed(word: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([word])[0]
    except HydraException:
        return None
