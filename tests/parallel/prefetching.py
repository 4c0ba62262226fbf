"""What the ranks run to show when FSDP gathers, and on which group."""

from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.utils.checkpoint import checkpoint

import mhc
from tests.parallel import jobs


def _log_gathers(log):
    """Each gather that starts, under the name of its unit."""
    gather = _fsdp_param_group.foreach_all_gather

    def logged(weights, group, *args, **kwargs):
        log.append(("gather", weights[0]._param_fqn, group.group_name))
        return gather(weights, group, *args, **kwargs)

    return patch.object(_fsdp_param_group, "foreach_all_gather", logged)


def order_of_gathers(case):
    """For forward and backward: `(what, name, group)` of each gather and all-to-all, and of each branch's start."""
    model, log, exchange = case.model(), [], dist.all_to_all_single

    def logged(*args, **kwargs):
        log.append(("exchange", "", (kwargs.get("group") or args[4]).group_name))
        return exchange(*args, **kwargs)

    for index, connection in enumerate(model.sublayers):
        note = lambda *_, index=index: log.append(("run", index, ""))  # noqa: E731
        connection.branch.register_forward_pre_hook(note)
        # After FSDP's own hook on the same tensor, and before any of the branch's backward.
        connection.branch.register_forward_hook(lambda _, __, out, note=note: out.register_hook(note) and None)
    with ExitStack() as stack:
        stack.enter_context(_log_gathers(log))
        stack.enter_context(patch.object(dist, "all_to_all_single", logged))
        loss = model.loss(*case.share(0)[:2])
        forward = len(log)
        loss.backward()
    return log[:forward], log[forward:]


def tensors_that_fsdp_would_move(case):
    """The keywords that are tensors when FSDP's hook on the model sees them. It moves them only to a GPU."""
    model, (ids, targets, documents) = case.model(), case.share(0)
    with patch.object(FSDPState, "_root_pre_forward", autospec=True, side_effect=FSDPState._root_pre_forward) as hook:
        model.loss(ids, targets, document_ids=documents)
    return [name for name, value in hook.call_args_list[0].args[3].items() if torch.is_tensor(value)]


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(8, 8), mhc.MoE(8, 8, 4, 2, losses=[])) for _ in range(3))
        self.blocks = nn.ModuleList(layers)

    def forward(self, x, depth=3, reentrant=False):
        for block in self.blocks[:depth]:
            x = checkpoint(block, x, use_reentrant=True) if reentrant else block(x)
        return x


@torch.no_grad()
def after_a_skipped_block():
    """The weights change after a pass that has prefetched a block and not run it."""
    model, x = jobs.sharded(Skipping(), 2), torch.linspace(-1, 1, 40).view(5, 8)
    model(x, depth=1)
    for weight in model.parameters():
        weight.mul_(3)
    return {"out": model(x)}


def gathers_of_a_reentrant_backward():
    model, log = jobs.sharded(Skipping(), 2), []
    assert all(isinstance(block, FSDPModule) for block in model.blocks)
    out = model(torch.ones(5, 8, requires_grad=True), reentrant=True)
    with _log_gathers(log):
        out.sum().backward()
    return [name.split(".")[1] for _, name, _ in log]
