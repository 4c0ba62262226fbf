"""A linear map with no bias, on the fastest matmul that the CPU has."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mhc.backends import choose, portable, requested
from mhc.backends.interface import Call, matmul_dtype
from mhc.ops.library import autocast_dtype, by_token, full_precision, intercepted, product_dtype, transformed
from mhc.ops.weight_cache import cast


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`. A CPU without instructions for half precision multiplies in fp32, which is tens of times faster."""
    dtype = product_dtype(x)
    if not x.is_cpu:
        return F.linear(x, _narrowed(weight, x))
    if matmul_dtype(x.device, dtype) != torch.float32:
        return F.linear(x, weight)
    if dtype != torch.float32:
        x, weight = x.float(), weight.float()
    with full_precision(x.device):
        usual = x.ndim > 1 and weight.shape[1:] == x.shape[-1:] and weight.dtype == x.dtype and weight.is_cpu
        if not usual or torch.compiler.is_compiling() or transformed([x, weight]):
            return F.linear(x, weight).to(dtype)
        return _Linear.apply(by_token(x, 1), weight, requested()).view(*x.shape[:-1], len(weight)).to(dtype)


def _narrowed(weight: Tensor, x: Tensor) -> Tensor:
    """Autocast's copy of a weight, which `cached_weights` keeps for a whole step."""
    dtype = autocast_dtype(x.device)
    # Without gradients autocast's own cache may span a generation. A wrapper, such as a DTensor, casts itself.
    leave = not torch.is_grad_enabled() or weight.dtype != torch.float32 or hasattr(weight, "__tensor_flatten__")
    return weight if dtype is None or leave else cast(weight, dtype)


def matmul(request: str, a: Tensor, b: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """`a @ b`, into `out` or added to it. Whatever watches or differentiates it gets torch's own."""
    unwatched = a.is_cpu and a.dtype == torch.float32 and not torch.is_grad_enabled() and not intercepted([a, b])
    backend = choose(request, Call("matmul", a.device, a.dtype, len(a))) if unwatched else portable
    return backend.matmul(a, b, out, add)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, request: str) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.request = request
        return matmul(request, x, weight.T).detach()  # A view of pooled memory could not be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (want_dx, want_dweight, _), grad = ctx.saved_tensors, ctx.needs_input_grad, grad.contiguous()
        with full_precision(x.device):
            dx = matmul(ctx.request, grad, weight) if want_dx else None
            return dx, matmul(ctx.request, grad.T, x) if want_dweight else None, None
