"""Dense layers that avoid PyTorch's slow CPU paths."""

import torch
from torch import Tensor, nn

from mhc import ops
from mhc.ops.dense.fused import rms_norm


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
            return rms_norm(x, self.weight, self.eps or 0.0)
        return super().forward(x)
