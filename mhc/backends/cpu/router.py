"""The router: allocate the results and launch `kernels/router.cpp`."""

import torch
from torch import Tensor

from mhc.backends.cpu.grouped import matmul
from mhc.backends.cpu.loader import launch, library
from mhc.backends.interface import SCORE_KINDS, Gating


def wide_matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return matmul(a.float(), b.float()).to(dtype)


def _settings(logits: Tensor, real: Tensor, gating: Gating) -> tuple:
    threads = torch.get_num_threads() if logits.shape[0] >= 512 else 1
    weighing = gating.renormalize, gating.scale, gating.balance, gating.z
    return threads, *real.shape, logits.shape[1], gating.top_k, SCORE_KINDS.index(gating.score), *weighing


def route(logits: Tensor, bias: Tensor, real: Tensor, given: Tensor | None, gating: Gating) -> tuple[Tensor, ...]:
    (tokens, experts), new = logits.shape, logits.new_empty
    floats = new(tokens, gating.top_k), new(tokens, experts), new(())
    integers = new(tokens, gating.top_k, dtype=torch.int64), new(experts, dtype=torch.int64)
    results = *floats, *integers, new(len(real), experts + 1)
    inputs = gating.groups, gating.keep, logits, bias, real, given
    launch(library("router").route, *_settings(logits, real, gating), *inputs, *results)
    return results


def route_backward(
    dweights: Tensor,
    dscores: Tensor | None,
    dloss: Tensor | None,
    logits: Tensor,
    real: Tensor,
    chosen: Tensor,
    slopes: Tensor,
    gating: Gating,
) -> Tensor:
    dlogits = logits.new_empty(logits.shape)
    inputs = gating.constant_total, dweights, dscores, dloss, logits, real, chosen, slopes
    launch(library("router").route_backward, *_settings(logits, real, gating), *inputs, dlogits)
    return dlogits
