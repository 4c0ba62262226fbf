"""A decoder-only language model with a connection round each attention and each MoE."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc.backends.interface import KINDS
from mhc.errors import UsageError
from mhc.models.attention import Attention, KVCache, rotations
from mhc.models.layers import Linear, RMSNorm
from mhc.nn import (
    Experts,
    HashTable,
    HyperConnection,
    HyperSequential,
    MoE,
    ReduceStreams,
    Router,
    SwiGLU,
    expand_streams,
    parts,
)
from mhc.nn.parts import Balancer, Loss, Selector, Spec
from mhc.ops import checks

STREAM_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
MOE_KEYWORDS = (
    *("num_experts", "top_k", "hidden_dim", "shared_experts", "quant", "swiglu_limit"),
    *("score", "select", "renormalize", "routed_scale", "losses", "balancer", "capacity_factor", "drop_by"),
)


class Context(NamedTuple):
    """What a sublayer may need besides its input."""

    ids: Tensor
    rotation: tuple[Tensor, Tensor]
    cache: KVCache | None


class AttentionBranch(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.norm = RMSNorm(dim)
        self.attention = Attention(dim, heads)

    def forward(self, h: Tensor, context: Context) -> Tensor:
        return self.attention(self.norm(h), context.rotation, context.cache)


class MoEBranch(nn.Module):
    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.norm = RMSNorm(moe.dim)
        self.moe = moe

    def forward(self, h: Tensor, context: Context) -> Tensor:
        return self.moe(self.norm(h), token_ids=context.ids)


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


class Transformer(nn.Module):
    """ids [B, T] -> logits [B, T, vocab_size], with RMSNorm, rotary positions and an MoE in every layer.

    connection: "residual", or a kind of `HyperConnection`. For one seed, all get the same other weights.
    recompute: replay the streams in backward instead of keeping them; see `HyperSequential`.
    stream_dtype: "float32", "bfloat16" or "float16"; by default the embedding's.
    learned_reduce: end with DeepSeek-V4's learned head instead of the streams' mean.
    hash_layers: this many of the first layers route by token id.
    The keywords from `num_experts` to `swiglu_limit` are `MoE`'s. `config` holds them all as plain data.
    """

    def __init__(
        self,
        vocab_size: int = 257,
        dim: int = 128,
        layers: int = 2,
        heads: int = 4,
        *,
        connection: str = "mhc",
        streams: int = 4,
        sinkhorn_iters: int = 20,
        learned_reduce: bool = False,
        recompute: bool = False,
        stream_dtype: str | torch.dtype | None = None,
        num_experts: int = 8,
        top_k: int = 2,
        hidden_dim: int = 128,
        shared_experts: int = 0,
        quant: str = "int8",
        score: str = "softmax",
        select: Selector | Spec = "top-k",
        renormalize: bool = True,
        routed_scale: float = 1.0,
        losses: Sequence[Loss | Spec] | None = ("balance",),
        balancer: Balancer | Spec | None = "loss-free",
        capacity_factor: float | None = None,
        drop_by: str = "position",
        swiglu_limit: float | None = None,
        hash_layers: int = 0,
        rope_base: float = 10_000.0,
        init_std: float = 0.02,
    ) -> None:
        keywords = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        self.config = _checked(keywords)
        moe = {name: keywords[name] for name in MOE_KEYWORDS}

        self.embedding = nn.Embedding(vocab_size, dim)
        branches: list[nn.Module] = []
        for layer in range(layers):
            hashed: dict[str, Any] = {"select": HashTable(vocab_size, seed=layer)} if layer < hash_layers else {}
            branches += [AttentionBranch(dim, heads), MoEBranch(MoE(dim, **moe | hashed))]
        self.sublayers: ResidualSequential | HyperSequential
        if connection == "residual":
            self.sublayers, self.reduce = ResidualSequential(map(Residual, branches)), None
        else:
            options: dict[str, Any] = {
                "streams": streams,
                "kind": connection,
                "sinkhorn_iters": sinkhorn_iters,
            }
            connections = (HyperConnection(dim, b, layer_index=i, **options) for i, b in enumerate(branches))
            self.sublayers = HyperSequential(*connections, recompute=recompute)
            self.reduce = ReduceStreams(dim, streams, learned_reduce)
        self.norm = RMSNorm(dim)
        self.head = Linear(dim, vocab_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise everything, as after `to_empty`. Matrices that write to the streams shrink with depth."""
        for module in self.modules():
            if isinstance(module, HyperConnection | ReduceStreams | RMSNorm | Router):
                module.reset_parameters()
            elif isinstance(module, nn.Embedding | Linear | Experts | SwiGLU):
                for weight in module.parameters():
                    nn.init.normal_(weight, std=self.config["init_std"])
        with torch.no_grad():
            for name, weight in self.named_parameters():
                if name.endswith((".out.weight", ".down")):
                    weight.div_((2 * self.config["layers"]) ** 0.5)

    def forward(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """With a `cache`, ids are the tokens that follow those it holds."""
        config = self.config
        checks.indices("ids", ids)
        if ids.ndim != 2:
            raise UsageError(f"ids must be [batch, length], not {list(ids.shape)}")
        try:
            x = self.embedding(ids)
        except IndexError as error:
            raise UsageError(f"ids must be from 0 to {config['vocab_size'] - 1}, the vocabulary's size") from error
        if config["stream_dtype"] is not None:
            x = x.to(getattr(torch, config["stream_dtype"]))
        start = 0 if cache is None else cache.length
        rotation = rotations(start, ids.shape[1], config["dim"] // config["heads"], config["rope_base"], x)
        context = Context(ids, rotation, cache)

        if self.reduce is None:
            x = self.sublayers(x, context)
        else:
            x = self.reduce(self.sublayers(expand_streams(x, config["streams"]), context))
        if cache is not None:
            cache.length += ids.shape[1]
        return self.head(self.norm(x))


def _checked(keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords as plain data, after the checks that no layer makes."""
    for name in ("vocab_size", "dim", "layers", "heads"):
        checks.whole(name, keywords[name])
    for name in ("recompute", "learned_reduce"):
        checks.one_of(name, keywords[name], (True, False))
    for name in ("rope_base", "init_std"):
        checks.number(name, keywords[name])
    checks.whole("hash_layers", keywords["hash_layers"], 0, keywords["layers"])
    checks.one_of("connection", keywords["connection"], ("residual", *KINDS))
    if keywords["dim"] % (2 * keywords["heads"]):
        raise UsageError(
            f"dim ({keywords['dim']}) must be a multiple of 2 * heads ({keywords['heads']}), for rotary positions"
        )

    dtype, balancer = keywords["stream_dtype"], keywords["balancer"]
    if dtype is not None:
        dtype = str(dtype).removeprefix("torch.")
        dtype = next((long for long, short in STREAM_DTYPES.items() if dtype == short), dtype)
        checks.one_of("stream_dtype", dtype, STREAM_DTYPES)
    return keywords | {
        "stream_dtype": dtype,
        "select": parts.describe(parts.build("select", keywords["select"])),
        "losses": [parts.describe(loss) for loss in parts.build_losses(keywords["losses"])],
        "balancer": None if balancer is None else parts.describe(parts.build("balancer", balancer)),
    }
