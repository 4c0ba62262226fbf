"""Router parts as plain data, for configs and checkpoints: a name, or a dict of a name and keywords."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from mhc.errors import UsageError
from mhc.nn.balancing import BalanceLoss, LossFreeBias, QuantileBias, ZLoss
from mhc.nn.selection import GroupLimited, HashTable, TopK

Spec = str | Mapping[str, Any]
Selector = TopK | GroupLimited | HashTable
Loss = BalanceLoss | ZLoss
Balancer = LossFreeBias | QuantileBias

PARTS: dict[str, Sequence[Any]] = {
    "select": (TopK, GroupLimited, HashTable),
    "losses": (BalanceLoss, ZLoss),
    "balancer": (LossFreeBias, QuantileBias),
}


def build(role: str, spec: Any) -> Any:
    """The part that a spec describes. A part, perhaps of a subclass, stands for itself."""
    if isinstance(spec, tuple(PARTS[role])):
        return spec
    keywords = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name, known = keywords.pop("name", None), {part.name: part for part in PARTS[role]}
    if not isinstance(name, str) or name not in known:
        raise UsageError(f"{role} must name one of {', '.join(known)}, not {spec!r}")
    try:
        return known[name](**keywords)
    except TypeError as error:
        fields = ", ".join(field.name for field in dataclasses.fields(known[name])) or "no settings"
        raise UsageError(f"{role} {name!r} takes {fields}, but got {keywords}") from error


def build_losses(specs: Any) -> tuple[Loss, ...]:
    """From a list of specs, a single one, or None."""
    if specs is None:
        return ()
    several = isinstance(specs, Sequence) and not isinstance(specs, str)
    return tuple(build("losses", spec) for spec in (specs if several else [specs]))


def describe(part: Any) -> dict[str, Any]:
    return {"name": part.name, **dataclasses.asdict(part)}
