"""Comparing a back end with the portable path, forward and backward, at the widths of a user's call."""

import functools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType

import torch
from torch import Tensor

from mhc.backends import portable
from mhc.backends.interface import HALF, Call
from mhc.backends.samples import Trial, trial
from mhc.errors import is_out_of_memory

__all__ = ["capturing", "distance", "error", "fault", "small", "tolerance", "trial", "variant"]

# More than one tile of any kernel, also for each of a matmul's two busy experts, and no multiple of one.
TOKENS, CPU_TOKENS = 301, 77
# A wider row, such as a token's logits, is a tile by itself.
WIDEST, TOKENS_IF_WIDER = 2**15, 21


@functools.lru_cache(maxsize=1024)
def variant(call: Call) -> Call:
    """The call without the sizes that no kernel is built for: its tokens, its capacity and a matmul's experts.

    Widths and `top_k` stay, since Triton builds other kernels for other ones. One check stands for a whole variant.
    """
    bins = call.bins
    if bins is not None and bins.capacity is not None:
        bins = bins._replace(capacity=5)
    return call._replace(tokens=0, bins=bins, experts=0)


def small(call: Call) -> Call:
    """The call that is checked in this one's place."""
    tokens = TOKENS_IF_WIDER if call.dim > WIDEST else CPU_TOKENS if call.device.type == "cpu" else TOKENS
    return variant(call)._replace(tokens=tokens, experts=3)


def capturing(device: torch.device) -> bool:
    """Whether a graph is being captured. It would record a check's launches, and it forbids reading their results."""
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return ask is not None and ask()


def fault(backend: ModuleType, call: Call) -> str | None:
    """What is wrong with the back end on a small call of this variant, if anything. May raise MemoryError."""
    try:
        with getattr(backend, "on_trial", nullcontext)(call.device), torch.autocast(call.device.type, enabled=False):
            if (found := error(backend, trial(small(call)))) > tolerance(call):
                return f"it differs from the portable path by {found:.2g}, relative"
            return backend.fault(small(call)) if hasattr(backend, "fault") else None
    except Exception as failure:  # A kernel can fail in any way; the caller reports it.
        if is_out_of_memory(failure):
            raise MemoryError(str(failure)) from failure
        return f"{type(failure).__name__}: {failure}"


def tolerance(call: Call) -> float:
    if call.quant != "none":  # Hardware may round a code the other way.
        return 0.04 if call.quant == "fp8" else 0.02
    if call.dtype in HALF or call.branch_dtype in HALF:
        return 0.02
    # On an accelerator, fp32 matmuls may run at reduced precision (TF32).
    return 1e-4 if call.device.type == "cpu" else 5e-3


def error(backend: ModuleType, run: Trial) -> float:
    return distance(run(backend), run(portable))


def distance(results: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> float:
    """The largest relative error, in norm, among the results. Indices must be equal."""
    worst = 0.0
    for got, want in zip(results, expected, strict=True):
        if got is None and want is None:
            continue
        if got is None or want is None or got.shape != want.shape or got.dtype != want.dtype:
            return math.inf
        if want.dtype == torch.int32 and not torch.equal(got, want):
            return math.inf
        got, want = got.float(), want.float()
        relative = (got - want).norm() / want.norm().clamp(min=1e-30)
        worst = max(worst, relative.nan_to_num(nan=math.inf).item())
    return worst
