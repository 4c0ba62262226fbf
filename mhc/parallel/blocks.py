"""Cutting a model into blocks, each of which FSDP gathers just before it runs and frees after."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from mhc import private
from mhc.nn import HyperConnection, HyperSequential, MoE, Router

STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, HyperSequential)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The items of every stack of layers that has an MoE or a connection in it, inner ones first."""
    found: dict[nn.Module, None] = {}
    for stack in model.modules():
        if isinstance(stack, STACKS) and any(isinstance(inner, MoE | HyperConnection) for inner in stack.modules()):
            for item in stack.children():
                # Never a connection itself: `read` and `write` pass FSDP's hooks by, and those hooks replace the
                # streams, after which HyperSequential could not replay them.
                block = item.branch if isinstance(item, HyperConnection) else item
                if isinstance(block, nn.Module) and not isinstance(block, nn.ModuleList | nn.ModuleDict):
                    found[block] = None

    # A tied weight must lie in one unit with all of its users.
    everywhere = _uses(model)
    return [
        block
        for block in reversed([module for module in model.modules() if module in found])
        if (inside := _uses(block)) and all(everywhere[weight] == count for weight, count in inside.items())
    ]


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def make_unit(unit: nn.Module, **options: Any) -> None:
    """`fully_shard`, between the hooks that show FSDP all of the unit's outputs."""
    routers = [module for module in unit.modules() if isinstance(module, Router)]
    unit.register_forward_hook(partial(_show_outputs, routers))
    fully_shard(unit, **options)
    unit.register_forward_hook(_own_output)


@torch.compiler.disable
def _show_outputs(routers: list[Router], unit: nn.Module, inputs: Any, output: Any) -> tuple[Any, list[Any]]:
    """FSDP starts a unit's backward from hooks on its outputs. Backward may start from the routers' losses alone."""
    routings = [entry.routing for router in routers for entry in router.ledger.waiting()]
    return _without_views(output), [(routing.loss, routing.logits, routing.scores) for routing in routings]


def _own_output(unit: nn.Module, inputs: Any, outputs: tuple[Any, list[Any]]) -> Any:
    return outputs[0]


def _without_views(output: Any) -> Any:
    """Changing a view in place would drop FSDP's hook on it."""
    return private.map_tensors(lambda out: out.clone() if out.requires_grad and private.is_view(out) else out, output)
