"""Changing the forward of a decoder layer in place, and trying such a change out first."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mhc.errors import UsageError
from mhc.integrations.transformers import private, versions

# Called with the layer, its class's own forward (bound), and the layer's arguments.
Forward = Callable[..., Any]


def unwrapped(model: Any) -> Any:
    """The transformers model itself, from under PEFT's wrapper if it has one."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(inner, versions.find("modeling_utils", "PreTrainedModel")):
        raise UsageError(f"expected a transformers model, not a {type(model).__name__}")
    return inner


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which each module has the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def check_replaceable(layer: nn.Module) -> None:
    if "forward" in vars(layer) and not private.hooked_by_accelerate(layer):
        raise UsageError(f"something has replaced the forward of this {type(layer).__name__}: apply mhc before it")


def replace_forward(layer: Any, forward: Forward) -> None:
    """Move the layer to a subclass of the same name.

    transformers puts gradient checkpointing around a class's forward, and finds layers by class and class name.
    """
    hooked = private.hooked_by_accelerate(layer)
    layer.__class__ = _subclass(layer.__class__, forward)
    if hooked:
        private.rebind_accelerate_hook(layer)


def replaced(layer: nn.Module) -> bool:
    return hasattr(type(layer), "stock_class")


def stock_forward(layer: Any) -> Any:
    """The family's own forward, unbound."""
    return (layer.stock_class if replaced(layer) else type(layer)).forward


@functools.cache
def _subclass(original: Any, replacement: Forward) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        return replacement(self, functools.partial(original.forward, self), *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:  # Pickle cannot look this class up by name.
        return _blank, (original, replacement), self.__getstate__()

    members = {"forward": forward, "stock_class": original, "__reduce_ex__": reduce, "__module__": __name__}
    return type(original.__name__, (original,), members)


def _blank(original: Any, replacement: Forward) -> nn.Module:
    return object.__new__(_subclass(original, replacement))


class Stub(nn.Module):
    """A cheap, distinctive function in the place of a norm or a branch. Attention returns `extras` Nones too."""

    def __init__(self, rate: float, extras: int = 0) -> None:
        super().__init__()
        self.rate, self.extras = rate, extras

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        out = torch.cos(self.rate * hidden_states)
        return (out, *[None] * self.extras) if self.extras else out


def with_children(layer: nn.Module, children: Mapping[str, nn.Module]) -> Any:
    """A layer with this one's class and settings, other children, and no checkpointing."""
    clone = object.__new__(type(layer))
    nn.Module.__init__(clone)
    vars(clone).update({name: value for name, value in vars(layer).items() if name not in vars(clone)})
    for name, child in children.items():
        clone.add_module(name, child)
    clone.training = False
    return clone


@torch.no_grad()
def dry_run(layer: nn.Module, expected: str, run: Callable[[], tuple[Tensor, Tensor]]) -> None:
    """Raise unless `run`, which runs copies of the layer with stubs for children, returns two equal results."""
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            torch.testing.assert_close(*run(), rtol=1e-3, atol=1e-3)
    except (AssertionError, AttributeError, IndexError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise versions.moved(f"{type(layer).__name__} does not compute {expected} ({reason})") from error
