"""Telling a user, in one line, that the model or the batch does not fit."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from mhc.errors import UsageError

REMEDY = "make the model smaller, or shard it over more devices"


def check_host_memory(model: nn.Module, precision: str, nodes: int) -> None:
    """Refuse a CPU run whose weights, gradients and one optimiser state alone exceed this machine's memory.

    The system would grant the memory, and kill the process when it came to be used. `model` is on the meta device.
    """
    present = _host_memory()
    count = sum(weight.numel() * (3 if weight.requires_grad else 1) for weight in model.parameters())
    needed = count * {"bf16-true": 2, "64-true": 8}.get(precision, 4) / nodes
    if needed > present:
        raise UsageError(
            f"the model is too large for memory: its {sum(w.numel() for w in model.parameters()):,} parameters need "
            f"at least {needed / 2**30:,.1f} GiB to train, and this machine has {present / 2**30:,.1f} GiB: {REMEDY}"
        )


def check_batch_memory(batch_size: int, seq_len: int, nodes: int) -> None:
    """Refuse a batch whose ids alone, as inputs and targets in int64, exceed this machine's memory."""
    if (needed := 16 * batch_size * seq_len / nodes) > (present := _host_memory()):
        raise UsageError(
            f"data.batch_size={batch_size} with data.seq_len={seq_len} is too large for memory: one step's token ids "
            f"need {needed / 2**30:,.1f} GiB, and this machine has {present / 2**30:,.1f} GiB. Lower one of them; "
            "data.batch_size counts sequences, not tokens"
        )


def _host_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


@contextmanager
def explained_if_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA's allocator has a class of its own.
        said = re.search(r"can't allocate memory|not enough memory|out of memory|bad_alloc", str(error))
        if not (said or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        size = re.search(r"to allocate ([\d.]+ \w+)", str(error))
        raise UsageError(
            f"out of memory{f', asking for {size[1]}' if size else ''}: lower data.micro_batch_size or data.seq_len, "
            f"set checkpoint_blocks=true, {REMEDY}"
        ) from error
