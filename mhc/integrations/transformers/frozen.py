"""Frozen matrices that stay in 16 bits, in a model that computes as if they were fp32."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mhc import lazy
from mhc.backends.interface import HALF
from mhc.integrations.transformers import experts, layers, private
from mhc.ops.library import product_dtype


def keep_narrow(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Give the frozen weights of linear maps, embeddings and patched experts the dtype that they were stored in.

    They are on the meta device. `dtype` stands for that of any that has no source. Other weights are few, and are
    read by code that expects fp32.
    """
    users: dict[Tensor, list[nn.Module | None]] = {}
    reached = set().union(*(_reached_into(type(module).__mro__) for module in model.modules()))
    for path, module in model.named_modules(remove_duplicate=False):
        for weight in module.parameters(recurse=False):
            fit = _can_widen(module, weight) and path.rpartition(".")[2] not in reached
            users.setdefault(weight, []).append(module if fit else None)
    for weight, modules in users.items():
        stored = getattr(lazy.source_of(weight), "stored_dtype", dtype)
        if weight.is_meta and not weight.requires_grad and stored in HALF and None not in modules:
            weight.data = weight.data.to(stored)
            for module in filter(None, modules):
                _widen_when_used(module)


def _can_widen(module: nn.Module, weight: Tensor) -> bool:
    if experts.is_stock(module):
        return weight.ndim == 3 and private.experts_implementation(module) in experts.NAMES.values()
    return weight.ndim == 2 and layers.stock_forward(module) in (nn.Linear.forward, nn.Embedding.forward)


@functools.cache
def _reached_into(classes: tuple[type, ...]) -> set[str]:
    """The names of the modules whose weight a family's code takes without calling them, if only for its dtype."""
    files = {cls.__module__ for cls in classes if cls.__module__.startswith("transformers.models.")}
    code = "".join(inspect.getsource(sys.modules[file]) for file in files)
    return set(re.findall(r"\bself\.(?:\w+\.)*(\w+)\.weight\b", code))


def _widen_when_used(module: Any) -> None:
    if experts.is_stock(module):
        module.mhc_widens = True
    elif isinstance(module, nn.Embedding) and not layers.replaced(module):
        module.register_buffer("like_output", torch.empty(0), persistent=False)  # It follows a cast of the model.
        layers.replace_forward(module, _embedding)
    elif not layers.replaced(module):
        layers.replace_forward(module, _linear)


def _embedding(module: Any, own_forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
    return own_forward(ids).to(module.like_output.dtype)


def _linear(module: Any, own_forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    dtype = product_dtype(x)
    if module.weight.dtype == dtype or module.weight.requires_grad:
        return own_forward(x)
    out = _Widened.apply(x.to(dtype), module.weight)
    return out if module.bias is None else out + module.bias.to(dtype)


class _Widened(torch.autograd.Function):
    """`x @ weight.T` in x's dtype. Backward casts the weight again, so that no copy of it is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return F.linear(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.saved_tensors[0].to(grad.dtype), None
