"""Causal self-attention with rotary positions.

Shapes: x [B, T, dim]; q, k, v [B, heads, T, head_dim].
"""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from mhc.backends.interface import compute_dtype
from mhc.models.layers import Linear
from mhc.ops.library import full_precision


class KVCache:
    """The keys and values of the tokens so far. Pass the same one to each call of a model."""

    def __init__(self) -> None:
        self.length = 0
        self._stored: dict[nn.Module, Tensor] = {}

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, and return all of them."""
        new, end = torch.stack([k, v]), self.length + k.shape[2]
        stored = self._stored.get(layer, new[..., :0, :])
        if end > stored.shape[3]:  # Doubling keeps the copying linear in the length.
            stored = self._stored[layer] = F.pad(stored, (0, 0, 0, 2 * end - stored.shape[3]))
        stored[..., self.length : end, :] = new
        return stored[0, :, :, :end], stored[1, :, :, :end]


def rotations(start: int, length: int, head_dim: int, base: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines [T, head_dim] that `rotate` needs at these positions, in fp32."""
    dtype, device = compute_dtype(like.dtype), like.device
    frequencies = base ** (-torch.arange(0, head_dim, 2, dtype=dtype, device=device) / head_dim)
    angles = (torch.arange(length, dtype=dtype, device=device) + start)[:, None] * frequencies
    return angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + head_dim/2]) by its position's angle."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(dim, 3 * dim)
        self.out = Linear(dim, dim)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor], cache: KVCache | None = None) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        q, k, mask = rotate(q, *rotation), rotate(k, *rotation), None
        if cache is not None:
            k, v = cache.extend(self, k, v)
            mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=x.device).tril(cache.length)
        # Half-precision products are slow on most CPUs.
        dtype = compute_dtype(q.dtype) if x.device.type == "cpu" else q.dtype
        with full_precision(x.device):
            y = F.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), mask, is_causal=mask is None)
        return self.out(rearrange(y.to(q.dtype), "b h t d -> b t (h d)"))
