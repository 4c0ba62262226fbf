"""The Transformer's branches, each a norm and a layer from [B, T, dim] to the same, and the plain residual."""

from typing import NamedTuple

from torch import Tensor, nn

from mhc.models.attention import Attention, KVCache
from mhc.models.layers import RMSNorm
from mhc.models.packing import Packing
from mhc.nn import MoE, SwiGLU


class Context(NamedTuple):
    """What a sublayer may need besides its input."""

    ids: Tensor
    rotation: tuple[Tensor, Tensor]
    cache: KVCache | None
    mask: Tensor | None = None
    packing: Packing | None = None


class AttentionBranch(nn.Module):
    def __init__(self, dim: int, heads: int, kv_heads: int | None = None, qk_norm: bool = False) -> None:
        super().__init__()
        self.norm = RMSNorm(dim)
        self.attention = Attention(dim, heads, kv_heads, qk_norm)

    def forward(self, h: Tensor, context: Context) -> Tensor:
        return self.attention(self.norm(h), context.rotation, context.cache, context.packing)


class MoEBranch(nn.Module):
    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.norm = RMSNorm(moe.dim)
        self.moe = moe

    def forward(self, h: Tensor, context: Context) -> Tensor:
        return self.moe(self.norm(h), context.mask, token_ids=context.ids)


class DenseBranch(nn.Module):
    def __init__(self, dim: int, hidden_dim: int, limit: float | None) -> None:
        super().__init__()
        self.norm = RMSNorm(dim)
        self.mlp = SwiGLU(dim, hidden_dim, limit=limit)

    def forward(self, h: Tensor, context: Context) -> Tensor:
        return self.mlp(self.norm(h))


class Residual(nn.Module):
    """The plain connection, with the same state-dict keys for its branch as a hyper-connection has."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return (x + self.branch(x, context)).to(x.dtype)


class ResidualSequential(nn.ModuleList):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        for sublayer in self:
            x = sublayer(x, context)
        return x
