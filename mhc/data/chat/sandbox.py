"""Jinja's sandbox, with what transformers gives a chat template. A template may come from anyone."""

import functools
import json
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from mhc.errors import UsageError


class _GenerationMarks(Extension):
    """`{% generation %}` renders its body. Targets are found the same way with and without these marks."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """Python and Jinja look up names with an underscore, so a template may store none."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


def _namespace(*args: Any, **values: Any) -> Namespace:
    namespace = _Namespace()
    for name, value in dict(*args, **values).items():
        namespace[name] = value
    return namespace


def _dict(*args: Any, **values: Any) -> dict[Any, Any]:
    """A function, where Jinja would hand out the class."""
    return dict(*args, **values)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    extensions: list[Any] = [_GenerationMarks, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "namespace": _namespace, "dict": _dict}
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"the chat template is not valid Jinja, on its line {error.lineno}: {error.message}") from None
