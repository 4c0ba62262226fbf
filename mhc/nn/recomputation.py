"""Telling a real forward pass from one that activation checkpointing repeats during backward."""

import torch
from torch import Tensor

from mhc.ops.library import like, op


def recomputing() -> bool:
    """Whether this forward runs inside a backward pass. Compiled code cannot ask: see `first_pass_only`."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def graph_withheld() -> bool:
    """Whether this is the first pass of reentrant checkpointing, which records no graph."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    # Unlike `no_grad`, the forward of an autograd.Function also turns forward-mode gradients off.
    return not torch._C._is_fwd_grad_enabled()


def first_pass_only(counts: Tensor) -> Tensor:
    """`counts`, or zeros in a recomputation. Compiled code decides each time it runs."""
    if torch.compiler.is_compiling():
        return _first_pass_only(counts)
    return torch.zeros_like(counts) if recomputing() else counts


@op("first_pass_only")
def _first_pass_only(counts: Tensor) -> Tensor:
    return torch.zeros_like(counts) if recomputing() else counts.clone()


_first_pass_only.register_fake(lambda counts: like(counts)[0])
