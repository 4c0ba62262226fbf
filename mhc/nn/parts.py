"""A layer's parts as plain data, for configs and checkpoints. Every `_target_` of a config is instantiated here.

A built-in part is a name, or a dict of a name and keywords. A user's is `{"_target_": "package.Name", ...keywords}`.
Building one imports its module, so a loader refuses a file with any `targets` unless its code is trusted.
"""

import copy
import dataclasses
import functools
import inspect
import json
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc.errors import UsageError
from mhc.nn.balancing import BalanceLoss, LossFreeBias, QuantileBias, ZLoss
from mhc.nn.selection import GroupLimited, HashTable, TopK

Spec = str | Mapping[str, Any]
Score = Callable[[Tensor], Tensor]  # logits [T, E] -> scores of 0 or more
Selector = Callable[[Tensor, int], Tensor] | HashTable  # biased scores [T, E], k -> ids [T, k]
Loss = Callable[..., Tensor]  # a `Routing` and, if it takes them, the counts of all ranks -> a number
Balancer = LossFreeBias | QuantileBias

PARTS: dict[str, Sequence[Any]] = {
    "select": (TopK, GroupLimited, HashTable),
    "losses": (BalanceLoss, ZLoss),
    "balancer": (LossFreeBias, QuantileBias),
}
TARGET, UNRECORDABLE = "_target_", "_unrecordable_"


def build(role: str, spec: Any) -> Any:
    """The part that a spec describes. A part, or any callable, stands for itself."""
    if is_target(spec):
        spec = instantiate(spec, bind_functions=True)
    if isinstance(spec, type):
        raise UsageError(f"{role} is the class {spec.__name__}: pass an instance, such as {spec.__name__}()")
    if isinstance(spec, tuple(PARTS[role])) or (callable(spec) and role != "balancer"):
        return spec
    keywords = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name, known = keywords.pop("name", None), {part.name: part for part in PARTS[role]}
    if not isinstance(name, str) or name not in known:
        raise UsageError(f"{role} must name one of {', '.join(known)}, or be a part of your own, not {spec!r}")
    try:
        return known[name](**keywords)
    except TypeError as error:
        fields = ", ".join(field.name for field in dataclasses.fields(known[name])) or "no settings"
        raise UsageError(f"{role} {name!r} takes {fields}, but got {keywords}") from error


def build_losses(specs: Any) -> tuple[Loss, ...]:
    """From a list of specs, a single one, or None."""
    return tuple(build("losses", spec) for spec in as_list(specs))


def as_list(specs: Any) -> list[Any]:
    return (
        [] if specs is None else list(specs) if isinstance(specs, Sequence) and not isinstance(specs, str) else [specs]
    )


def build_module(role: str, spec: Any, **offered: Any) -> nn.Module:
    """A module, or one made by a class or a spec, which is passed those `offered` keywords that it names."""
    if is_target(spec):
        spec = instantiate(spec, offered, bind_functions=True)
    if callable(spec) and not isinstance(spec, nn.Module):
        spec = _called(spec, {}, offered)
    if not isinstance(spec, nn.Module):
        raise UsageError(f"{role} must be a module, its class, or {{{TARGET}: package.Name, ...}}, not {spec!r}")
    return spec


def is_target(spec: Any) -> bool:
    return isinstance(spec, Mapping) and (TARGET in spec or UNRECORDABLE in spec)


def locate(target: Any) -> Callable[..., Any]:
    """Import the class or function that a `_target_` names."""
    try:
        # A model on the meta device may be the first to import the module, whose own tensors must still be real.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            found = pkgutil.resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"cannot import {TARGET}={target} ({error}): give package.module.Name, "
            "installed, on PYTHONPATH or in the working directory"
        ) from error
    if not callable(found):
        raise UsageError(f"{TARGET}={target} is a {type(found).__name__}: name a class or a function")
    return found


def resolve(spec: Mapping[str, Any], *, bind_functions: bool = True) -> tuple[Callable[..., Any], dict[str, Any]]:
    """What `spec` names, with any `_args_` bound, and its keywords. Targets among the arguments are instantiated."""
    check_recordable(spec)
    named = locate(spec[TARGET])
    given = {key: value for key, value in spec.items() if key not in (TARGET, "_partial_")}
    keywords = instantiate(given, bind_functions=bind_functions)
    arguments = keywords.pop("_args_", ())
    return functools.partial(named, *arguments) if arguments else named, keywords


def instantiate(config: Any, offered: Mapping[str, Any] | None = None, *, bind_functions: bool = False) -> Any:
    """Call each `_target_` with the `_args_` and keywords beside it, inner ones first. `_partial_: true` only binds.

    offered: further keywords for the outermost target, which is passed those that it names.
    bind_functions: `_partial_` is true by default for a function, since a layer's part may be one.
    """
    if isinstance(config, list):
        return [instantiate(value, bind_functions=bind_functions) for value in config]
    if not isinstance(config, Mapping):
        return config
    if not is_target(config):
        return {key: instantiate(value, bind_functions=bind_functions) for key, value in config.items()}
    named, keywords = resolve(config, bind_functions=bind_functions)
    if config.get("_partial_", bind_functions and not isinstance(locate(config[TARGET]), type)):
        return functools.partial(named, **keywords) if keywords else named
    return _called(named, keywords, offered or {})


def for_one_layer(part: Any) -> Any:
    """A part that is a module has weights, which the layers of a model must not share."""
    if isinstance(part, list | tuple):
        return [for_one_layer(each) for each in part]
    return copy.deepcopy(part) if isinstance(part, nn.Module) else part


def recorded(role: str, spec: Any) -> Any:
    """A keyword's value as plain data, with a built-in part's defaults filled in."""
    if role in PARTS and spec is not None and not is_target(spec):
        spec = build(role, spec)
    return spec if spec is None or isinstance(spec, str) else describe(spec)


def describe(part: Any) -> dict[str, Any]:
    """Plain data from which the part can be built again, or else a note that `check_recordable` refuses."""
    if any(type(part) in kinds for kinds in PARTS.values()):
        return {"name": part.name, **dataclasses.asdict(part)}
    named, keywords = part, {}
    if is_target(part):
        named, keywords = None, dict(part)
    elif isinstance(part, functools.partial) and not part.args:
        named, keywords = part.func, part.keywords
    elif not (isinstance(part, type) or inspect.isroutine(part)):
        named, keywords = type(part), _constructor_keywords(part)
    name = keywords[TARGET] if named is None else _import_name(named)
    try:
        return {TARGET: name, **json.loads(json.dumps(keywords, default=_plain))} if name else _unrecordable(named)
    except TypeError:
        return _unrecordable(named or name)


def targets(config: Any) -> list[str]:
    """The names that building this plain data would import."""
    return list(_values(config, TARGET))


def check_recordable(config: Any) -> None:
    for name in _values(config, UNRECORDABLE):
        raise UsageError(
            f"the part {name} cannot be saved, as nothing says how to build it again: define it at the top level of a "
            f"module, and give it as {{'{TARGET}': 'package.Name', ...}} with plain keywords"
        )


def _called(make: Any, keywords: Mapping[str, Any], offered: Mapping[str, Any]) -> Any:
    try:
        signature = inspect.signature(make)
    except ValueError:  # Many built-in functions have none.
        return make(**keywords)
    taken = {name: value for name, value in offered.items() if name in signature.parameters} | dict(keywords)
    try:
        signature.bind(**taken)
    except TypeError as error:  # The message leaves out the values, of which one may be a password.
        name = getattr(getattr(make, "func", make), "__name__", type(make).__name__)
        raise UsageError(f"{name} cannot be built from {', '.join(taken) or 'no keywords'}: {error}") from error
    return make(**taken)


def _constructor_keywords(part: Any) -> Any:
    """A dataclass's fields say how it was built, and an object with no state needs none. Others give no plain data."""
    if dataclasses.is_dataclass(part) and not isinstance(part, nn.Module):
        fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part) if field.init}
        return fields if fields.keys() == getattr(part, "__dict__", fields).keys() else part
    return {} if getattr(part, "__dict__", None) == {} else part


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping | Sequence):  # Hydra's containers.
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(value)


def _import_name(named: Any) -> str | None:
    for attribute in ("__qualname__", "__name__"):  # torch's functions have a qualified name that cannot be imported.
        name = f"{getattr(named, '__module__', None)}.{getattr(named, attribute, None)}"
        try:
            if pkgutil.resolve_name(name) is named:
                return name
        except (ImportError, AttributeError, ValueError):
            continue
    return None


def _unrecordable(named: Any) -> dict[str, str]:
    return {UNRECORDABLE: getattr(named, "__qualname__", str(named))}


def _values(data: Any, key: str) -> Iterator[Any]:
    if isinstance(data, Mapping):
        yield from [data[key]] if key in data else []
        data = list(data.values())
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        for item in data:
            yield from _values(item, key)
