"""Gathering each FSDP unit's weights while the block before it runs.

FSDP's own forward prefetch only happens when the host runs ahead of the device. With parallel experts it never does,
since every MoE layer syncs. Its backward prefetch looks one unit ahead, which for experts is the block around them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from mhc import private
from mhc.parallel.experts import has_experts


def prefetch_in_order(model: Any) -> None:
    """Take a sharded model's units to run in the order in which it holds them. Another order only costs time."""
    blocks, waiting = _outermost_units(model), dict[FSDPModule, None]()
    for index, unit in enumerate([model, *blocks]):
        ahead = _next_units(blocks[index:])
        unit.set_modules_to_forward_prefetch(ahead)
        unit.register_forward_pre_hook(partial(_note_prefetch, waiting, ahead), prepend=True)
    for index, block in enumerate(blocks):
        block.set_modules_to_backward_prefetch(_next_units(blocks[:index][::-1]))
        for unit in _units(block):
            unit.register_forward_hook(partial(_note_use, waiting))
    # Backward needs it first. The model could prefetch it, but would do so again for each router's loss.
    for last in blocks[-1:]:
        last.set_reshard_after_forward(False)
    model.register_forward_hook(partial(_drop_unused, waiting))


def _units(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, FSDPModule)]


def _outermost_units(module: nn.Module) -> list[Any]:
    found = ([child] if isinstance(child, FSDPModule) else _outermost_units(child) for child in module.children())
    return list(dict.fromkeys(unit for units in found for unit in units))


def _next_units(blocks: Sequence[nn.Module]) -> list[Any]:
    """Those of the first block, and of the second if the first has no MoE: attention is too short to hide a gather."""
    count = 1 if blocks and any(map(has_experts, blocks[0].modules())) else 2
    return [unit for block in blocks[:count] for unit in _units(block)]


@torch.compiler.disable
def _note_prefetch(waiting: dict[FSDPModule, None], ahead: list[Any], unit: Any, inputs: Any) -> None:
    """FSDP takes a reentrant recomputation for a forward, and would gather blocks whose backward is over."""
    ahead = [] if private.recomputing() else ahead
    unit.set_modules_to_forward_prefetch(ahead)
    waiting.update(dict.fromkeys(ahead))


@torch.compiler.disable
def _note_use(waiting: dict[FSDPModule, None], unit: Any, *_: Any) -> None:
    waiting.pop(unit, None)


@torch.compiler.disable
def _drop_unused(waiting: dict[FSDPModule, None], *_: Any) -> None:
    """Without a backward, FSDP keeps the gather of a block that was skipped, and would use it after the next update."""
    for unit in waiting:
        unit.unshard()
        unit.reshard()
    waiting.clear()
