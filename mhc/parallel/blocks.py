"""Finding a model's blocks: what FSDP gathers, `compile` compiles and `checkpoint_blocks` recomputes, one at a time."""

from collections.abc import Iterator

from torch import nn

from mhc.nn import MoE
from mhc.nn.streams import Connection


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The layers in `model`'s outermost `ModuleList`s, `ModuleDict`s and `Sequential`s, if they have weights.

    Of a connection the block is its branch, since a stack may run a connection without calling it.
    """
    return [block for block in dict.fromkeys(_blocks(model)) if _has_weights(block)]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, Connection):
        yield from [module.branch] if isinstance(module.branch, nn.Module) else []
    elif not isinstance(module, MoE):
        for child in module.children():
            yield from [child] if _is_layer(module, child) else _blocks(child)


def _is_layer(stack: nn.Module, item: nn.Module) -> bool:
    if isinstance(stack, nn.ModuleDict) and _is_leaf(item):  # An embedding or a norm, kept beside the layers.
        return False
    listed = isinstance(stack, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return listed and not (isinstance(item, Connection) or _is_stack(item))


def _is_stack(module: nn.Module) -> bool:
    """Whether it holds layers, and is not one itself, as `Sequential(norm, linear, activation)` is."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
        return True
    parts = [part for part in module.children() if _has_weights(part)]
    if hasattr(module, "__iter__") and parts:
        alike = len(parts) > 1 and len(set(map(type, parts))) == 1 and not _is_leaf(parts[0])
        if alike or all(isinstance(part, Connection) for part in parts):
            return True
    return sum(isinstance(part, MoE) for part in module.modules()) > 1 and len(find_blocks(module)) > 1


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
