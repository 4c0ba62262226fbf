"""A config key, said once: a dataclass field with its default, its rule, its help and its tags.

The checks, `--help`, resumes, sweeps, exports and the report all read these fields.
"""

import dataclasses
import difflib
import enum
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from mhc.errors import UsageError

T = TypeVar("T")


class Tag(enum.Flag):
    """A key with no tag affects the result, and a resume refuses a change to it."""

    NONE = 0
    RESUMABLE = enum.auto()  # It affects the result, and may change at a resume.
    LENGTH = enum.auto()  # It says how long the run is, so a sweep extends a job that differs only in this.
    SPEED = enum.auto()  # It changes speed or memory, and the result only by rounding.
    BOOKKEEPING = enum.auto()  # It says only what is logged, saved or printed.
    START = enum.auto()  # It belongs to one start of a run, and no later start inherits it.
    SCORING = enum.auto()  # Losses compare only between runs that agree on it.
    TEXT = enum.auto()  # On the command line it stays as typed, even if it looks like a number or a sweep.
    SECRET = enum.auto()  # Its value is never stored or printed.


class Rule(NamedTuple):
    """The values that a key takes. `wanted` completes "KEY must be ..."."""

    wanted: str
    accepts: Callable[[Any], bool]

    def or_null(self) -> "Rule":
        return Rule(f"{self.wanted}, or null", lambda value: value is None or self.accepts(value))

    def check(self, key: str, value: Any) -> None:
        if not self.accepts(value):
            raise UsageError(f"{key} must be {self.wanted}, not {'null' if value is None else repr(value)}")


def integer(least: int, most: int = 2**63) -> Rule:
    wanted = f"a whole number from {least} to {'2**63' if most == 2**63 else f'{most:,}'}"
    return Rule(wanted, lambda value: type(value) is int and least <= value <= most)


def number(wanted: str, within: Callable[[float], bool]) -> Rule:
    return Rule(
        wanted, lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max and within(value)
    )


def one_of(*names: str) -> Rule:
    return Rule(f"one of {', '.join(names)}", lambda value: value in names)


ANY = Rule("anything", lambda value: True)  # for a key that its user checks
FLAG = Rule("true or false", lambda value: isinstance(value, bool))
NAME = Rule("a name or a path", lambda value: isinstance(value, str) and value != "")
POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number, 0 or more", lambda value: value >= 0)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)


class Key(NamedTuple):
    default: Any
    rule: Rule
    help: str
    tags: Tag = Tag.NONE

    @property
    def affects_result(self) -> bool:
        return not self.tags & (Tag.SPEED | Tag.BOOKKEEPING | Tag.START)

    @property
    def resumable(self) -> bool:
        """Whether it may change at a resume."""
        return not self.affects_result or bool(self.tags & (Tag.RESUMABLE | Tag.LENGTH))


def setting(default: Any, rule: Rule, help: str, tags: Tag = Tag.NONE) -> Any:
    """A field of a config's dataclass."""
    metadata = {"key": Key(default, rule, help, tags)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def section(schema: type[T]) -> T:
    """A field that is a config's dataclass itself."""
    return dataclasses.field(default_factory=schema, metadata={"section": schema})


def keys_of(schema: Any, prefix: str = "") -> dict[str, Key]:
    """A dataclass's keys, those of its sections included, under their dotted names."""
    keys: dict[str, Key] = {}
    for field in dataclasses.fields(schema):
        if "section" in field.metadata:
            keys |= keys_of(field.metadata["section"], f"{prefix}{field.name}.")
        else:
            keys[prefix + field.name] = field.metadata["key"]
    return keys


def defaults_of(schema: Any) -> dict[str, Any]:
    """A dataclass's defaults as nested plain values, as they are written: before any `__post_init__`."""
    return nest({name: key.default for name, key in keys_of(schema).items()})


def parse(schema: type[T], values: Any, prefix: str = "") -> T:
    """A dataclass from plain values, with defaults for those left out. The first mistake raises a `UsageError`."""
    check_section(prefix.removesuffix("."), values)
    fields = {field.name: field.metadata for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    given = {}
    for name, value in values.items():
        if name not in fields:
            raise unknown_key(next(flatten({name: value}, prefix), (prefix + name,))[0], keys_of(schema, prefix))
        if "section" in fields[name]:
            given[name] = parse(fields[name]["section"], value, f"{prefix}{name}.")
            continue
        key = fields[name]["key"]
        given[name] = _as_text(value) if Tag.TEXT in key.tags else value
        key.rule.check(prefix + name, given[name])
    return schema(**given)


def check_section(name: str, values: Any) -> None:
    if not isinstance(values, Mapping):
        raise UsageError(f"{name} is a group of settings: set them one by one, as {name}.NAME=VALUE")


def unknown_key(name: str, known: Iterable[str]) -> UsageError:
    known = list(known)
    elsewhere = [key for key in known if key.rpartition(".")[2] == name.rpartition(".")[2]]
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75) or elsewhere
    return UsageError(f"there is no setting {name}: {f'did you mean {close[0]}?' if close else '--help lists them'}")


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value under its dotted key. A mapping whose keys `nest` could not give back is one value."""
    for name, value in values.items():
        if isinstance(value, Mapping) and value and all(isinstance(key, str) and "." not in key for key in value):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`. Lists and dicts are copied."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        inner = nested
        for part in path:
            inner = inner.setdefault(part, {})
        inner[name] = _copied(value)
    return nested


def merge(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with `top` laid over it, section by section."""
    merged = _copied(base)
    for name, value in top.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = merge(merged[name], value) if both else _copied(value)
    return merged


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copied(item) for name, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list | tuple) else value


def _as_text(value: Any) -> Any:
    """YAML reads a folder called 2024 as a number."""
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return str(value) if type(value) in (int, float) else value
