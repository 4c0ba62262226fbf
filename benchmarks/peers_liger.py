"""Liger-Kernel's mHC, as a baseline for the connection's benchmark on a GPU. Needs `pip install liger-kernel`."""

import torch
from torch import nn


def liger_connection(dim: int, streams: int, dtype: torch.dtype, device: torch.device | str) -> nn.Module:
    """Liger's connection around a branch that does nothing: [..., streams, dim] -> the same shape.

    Its projection is in the streams' dtype, which is its fast setting; ours is always fp32. It mixes with the
    transpose of our `res`, so compare times and memory with it, not results.
    """
    from liger_kernel.transformers.mhc import LigerMHC

    layer = LigerMHC(nn.Identity(), hc=streams, c=dim, phi_dtype=dtype, allow_fp32=dtype == torch.float32)
    return layer.to(device)
