"""Causal self-attention with rotary positions.

Shapes: x [B, T, dim]; q [B, heads, T, head_dim]; k, v [B, kv_heads, T, head_dim].
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhc.backends.interface import compute_dtype, matmul_dtype
from mhc.backends.portable.dense import rotate
from mhc.models.layers import Linear, RMSNorm
from mhc.models.packing import Packing, attend
from mhc.ops.dense.fused import attention, attention_is_fused
from mhc.ops.library import full_precision


class KVCache:
    """The keys and values of the tokens so far. Pass the same one to each call of a model."""

    def __init__(self) -> None:
        self.length = 0
        self.mask: Tensor | None = None  # [B, length], once a call has given one
        self.document_ids: Tensor | None = None
        self._stored: dict[nn.Module, Tensor] = {}

    def follow(self, ids: Tensor, mask: Tensor | None, document_ids: Tensor | None) -> tuple[Tensor | None, ...]:
        """Note the new tokens' mask and documents, and return those of all tokens.

        Tokens without a mask are real, and those without document ids belong to their neighbour's document.
        """
        held, new = self.length, ids.shape[1]
        if mask is not None or self.mask is not None:
            real = ids.new_ones(len(ids), held + new, dtype=torch.bool)
            old = real if self.mask is None else self.mask
            self.mask = torch.cat([old[:, :held], real[:, held:] if mask is None else mask], 1)
        if self.document_ids is not None:
            old = self.document_ids[:, :held]
            self.document_ids = torch.cat(
                [old, old[:, -1:].expand(-1, new) if document_ids is None else document_ids], 1
            )
        elif document_ids is not None:
            self.document_ids = torch.cat([document_ids[:, :1].expand(-1, held), document_ids], 1)
        return self.mask, self.document_ids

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


class Attention(nn.Module):
    """Each of `kv_heads` keys and values serves a group of heads. `qk_norm` norms each head's q and k, as in Qwen3."""

    def __init__(self, dim: int, heads: int, kv_heads: int | None = None, qk_norm: bool = False) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads or heads, dim // heads
        self.qkv = Linear(dim, (heads + 2 * self.kv_heads) * self.head_dim)
        self.out = Linear(dim, dim)
        self.q_norm = RMSNorm(self.head_dim) if qk_norm else None
        self.k_norm = RMSNorm(self.head_dim) if qk_norm else None

    def forward(
        self, x: Tensor, rotation: tuple[Tensor, Tensor], cache: KVCache | None = None, packing: Packing | None = None
    ) -> Tensor:
        qkv, sizes = self.qkv(x).unflatten(-1, (-1, self.head_dim)), [self.heads, self.kv_heads, self.kv_heads]
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = qkv.split(sizes, 2)
            qkv = torch.cat([self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype), v], 2)
        if cache is None and packing is None and attention_is_fused(qkv, self.kv_heads):
            return self.out(attention(qkv, *rotation, self.heads).flatten(2))
        q, k, v = qkv.split(sizes, 2)
        q, k, v = rotate(q.transpose(1, 2), *rotation), rotate(k.transpose(1, 2), *rotation), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(self, k, v)
        dtype = matmul_dtype(x.device, q.dtype)
        with full_precision(x.device):
            y = attend(q.to(dtype), k.to(dtype), v.to(dtype), packing)
        return self.out(y.to(q.dtype).transpose(1, 2).flatten(2))
