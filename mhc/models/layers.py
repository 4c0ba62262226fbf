"""Dense layers that avoid PyTorch's slow CPU paths."""

from typing import Any

import torch
from torch import Tensor, nn

from mhc import ops
from mhc.backends.interface import compute_dtype
from mhc.ops.library import full_precision


class Linear(nn.Linear):
    """`nn.Linear` without a bias, on `ops.linear`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight)


class RMSNorm(nn.RMSNorm):
    """Takes streams of any dtype, and answers in its weight's."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.device.type == "cpu" and not torch.compiler.is_compiling():
            return _RMSNorm.apply(x, self.weight, self.eps)
        return super().forward(x)


class _RMSNorm(torch.autograd.Function):
    """On the CPU, PyTorch's RMSNorm is a chain of small ops whose backward makes twice as many passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=compute_dtype(x.dtype))
        inv_rms = torch.rsqrt(norm.square() / x.shape[-1] + eps)
        ctx.save_for_backward(x, weight, inv_rms)
        return (x * inv_rms).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inv_rms = ctx.saved_tensors
        with full_precision(x.device):
            wide = weight.to(inv_rms.dtype)
            product = (grad.to(wide.dtype) * x).reshape(-1, x.shape[-1])
            along_x = (product @ wide).view_as(inv_rms) * inv_rms.square() / -x.shape[-1]
            dx = (grad * wide).addcmul_(x, along_x).mul_(inv_rms)
            return dx.to(x.dtype), (inv_rms.flatten() @ product).to(weight.dtype), None
