"""Sinkhorn normalisation."""

import math
from types import ModuleType

import torch
from torch import Tensor

from mhc.backends import choose, portable, requested
from mhc.backends.interface import Call, compute_dtype
from mhc.errors import UsageError
from mhc.ops import checks
from mhc.ops.library import full_precision, like, op


def sinkhorn(h_res: Tensor, sinkhorn_iters: int = 20, eps: float = 1e-6) -> Tensor:
    """Logits [..., n, n] -> nearly doubly stochastic matrices in fp32 (fp64 for fp64), on the best back end.

    A softmax over each row, plus eps; a division by the column sums; then `sinkhorn_iters - 1` rounds of
    rows and columns, with eps added to every sum. The gradient is that of these finite steps.
    """
    logits = _checked(h_res, sinkhorn_iters, eps)
    return sinkhorn_op(logits, int(sinkhorn_iters), float(eps), requested()).view(h_res.shape)


def sinkhorn_knopps(h_res: Tensor, sinkhorn_iters: int = 20, eps: float = 1e-6) -> Tensor:
    """`sinkhorn` in plain PyTorch under ordinary autograd, whatever the back end."""
    with full_precision(h_res.device):
        return portable.sinkhorn(_checked(h_res, sinkhorn_iters, eps), sinkhorn_iters, eps).view(h_res.shape)


def _checked(h_res: Tensor, iters: int, eps: float) -> Tensor:
    checks.floating("h_res", h_res)
    if h_res.ndim < 2 or h_res.shape[-1] != h_res.shape[-2] or h_res.shape[-1] == 0:
        raise UsageError(f"h_res must be square matrices, [..., n, n], not {list(h_res.shape)}")
    checks.integer("sinkhorn_iters", iters)
    checks.number("eps", eps, zero=True)
    return h_res.reshape(math.prod(h_res.shape[:-2]), *h_res.shape[-2:]).to(compute_dtype(h_res.dtype))


def sinkhorn_backend(request: str, device: torch.device, dtype: torch.dtype, t: int, n: int, iters: int) -> ModuleType:
    return choose(request, Call("sinkhorn", device, dtype, t, streams=n, iters=iters))


def _backend(request: str, logits: Tensor, iters: int) -> ModuleType:
    return sinkhorn_backend(request, logits.device, logits.dtype, logits.shape[0], logits.shape[1], iters)


@op("sinkhorn", lambda logits: like(logits))
def sinkhorn_op(logits: Tensor, iters: int, eps: float, request: str) -> Tensor:
    return _backend(request, logits, iters).sinkhorn(logits, iters, eps)


@sinkhorn_op.gradients("logits")
def sinkhorn_backward_op(grad: Tensor, logits: Tensor, iters: int, eps: float, request: str) -> Tensor:
    return _backend(request, logits, iters).sinkhorn_backward(grad, logits, iters, eps)
