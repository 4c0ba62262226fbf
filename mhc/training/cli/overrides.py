"""The words of a command line, made ready for Hydra. Its grammar reads 2024_01 as a number, and a comma as a sweep."""

import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from mhc import fields
from mhc.config import keys_for
from mhc.config.schema import PretrainedConfig
from mhc.fields import NAME, Key, Tag
from mhc.training.presets import config_dir

KEYS = keys_for({})
_TEXT_KEYS = {
    name: key for name, key in (KEYS | fields.keys_of(PretrainedConfig, "model.")).items() if Tag.TEXT in key.tags
}
# Hydra's and the loggers' keys have no field to tag.
_OTHERS_TEXT = re.compile(r"hydra\.(run|sweep)\.dir|logger\.\w+\.(project|name|\w+_name)")
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# An item of a list or a sweep, between its brackets and commas.
_ITEM = re.compile(rf"\s*(?:{_QUOTED})\s*|(?:\$\{{[^}}]*\}}|\\.|[^\[\],])+")


def as_typed(word: str, sweep: bool) -> str:
    """A word of the command line, with the quotes that make Hydra read a text setting's value as text."""
    key, equals, value = word.partition("=")
    name = key.lstrip("+")
    if not equals or not (name in _TEXT_KEYS or _OTHERS_TEXT.fullmatch(name)):
        return word
    rule = _TEXT_KEYS.get(name, Key(None, NAME, "")).rule
    prose = rule.accepts("")
    if prose or not os.path.lexists(os.path.expanduser(value)):
        parsed = _parsed(word)
        if sweep and parsed and parsed.is_sweep_override() and re.match(r"(choice|range|glob|sort|shuffle)\(", value):
            return word
        listed = rule.accepts(["a", "b"]) and value.startswith("[") and value.endswith("]")
        swept = sweep and "," in value and not (prose and ", " in value and not (parsed and value[0] in "'\""))
        if listed or swept:
            items = f"{key}={_ITEM.sub(lambda item: _item(item[0].strip(), prose), value)}"
            if _parsed(items):
                return items
    return f"{key}={_item(value, prose)}"


def forced(word: str, always: bool = False) -> str:
    """With `++` before a key that Hydra may not have, so that our own checks judge it.

    A resumed run may have the key, and for a typo Hydra would advise adding it.
    """
    key, equals, value = word.partition("=")
    name = key.lstrip("+~")
    if re.fullmatch(r"~(logger|callbacks)\.\w+", key):
        return f"++{name}=null"
    if not equals or not re.fullmatch(r"\+{0,2}[\w.-]+", key) or key.startswith("-") or name.startswith("hydra."):
        return word
    if "." not in name and (name not in KEYS or (config_dir() / name).is_dir()):  # a group, perhaps the user's
        return word
    return f"++{name}={value}" if always or key != name or name not in KEYS else word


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
