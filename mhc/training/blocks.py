"""`compile` and `checkpoint_blocks`. Both replace a block's `forward`, so no weight changes its name."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mhc.errors import UsageError
from mhc.models import Transformer
from mhc.nn import HyperConnection, HyperSequential

STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, HyperSequential)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The items of the outermost stacks of layers that have weights. Of a connection, its branch."""
    if isinstance(model, Transformer):
        return [sublayer.get_submodule("branch") for sublayer in model.sublayers.children()]
    return [block for block in dict.fromkeys(_blocks(model)) if next(block.parameters(), None) is not None]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, HyperConnection):  # A stack calls its `read` and `write`, not its `forward`.
            yield from child.children()
        elif isinstance(module, STACKS) and not isinstance(child, nn.ModuleList | nn.ModuleDict | HyperSequential):
            yield child
        else:
            yield from _blocks(child)


def wrap_blocks(model: nn.Module, *, compile: bool, checkpoint_blocks: bool) -> None:
    """Compile each block, or recompute it in backward, or both. Blocks of one class share their compiled code."""
    if not (compile or checkpoint_blocks):
        return
    blocks = find_blocks(model)
    if checkpoint_blocks and not blocks:
        raise UsageError(
            f"checkpoint_blocks=true finds no blocks in this {type(model).__name__}: "
            "keep its layers in a ModuleList or a Sequential"
        )
    for block in blocks or [model]:
        forward = torch.compile(block.forward) if compile else block.forward
        block.forward = _recomputed(forward) if checkpoint_blocks else forward


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    return recomputed
