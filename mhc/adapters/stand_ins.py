"""Trying a model whose matrices are not read yet, in the memory of the largest one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mhc import lazy

PERIOD = 2**20 + 7  # of the random values. It is a prime, so that no two rows are alike.


@contextmanager
def stand_ins(model: nn.Module) -> Iterator[None]:
    """Put frozen views of one random buffer in the place of the unread weights.

    What a trial asks, such as which tokens see which, follows from the architecture and not from these values.
    """
    slots = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if lazy.source_of(weight) is not None
    ]
    buffers: dict[torch.dtype, Tensor] = {}
    for _, _, weight in sorted(slots, key=lambda slot: -slot[2].numel()):
        if weight.dtype not in buffers:
            values = 0.02 * torch.randn(min(PERIOD, weight.numel()), generator=torch.Generator().manual_seed(0))
            buffers[weight.dtype] = values.to(weight.dtype).repeat(-(-weight.numel() // len(values)))
    try:
        for module, name, weight in slots:
            setattr(module, name, nn.Parameter(buffers[weight.dtype][: weight.numel()].view(weight.shape), False))
        yield
    finally:
        for module, name, weight in slots:
            setattr(module, name, weight)
