"""A decoder-only language model with a connection around each attention and each feed-forward layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhc.backends.interface import KINDS
from mhc.errors import UsageError
from mhc.models.attention import KVCache, rotations
from mhc.models.head import Head, TiedHead
from mhc.models.layers import Linear, RMSNorm
from mhc.models.packing import check_documents, checked_mask, pack
from mhc.models.sublayers import AttentionBranch, Context, DenseBranch, MoEBranch, Residual, ResidualSequential
from mhc.nn import (
    Experts,
    HashTable,
    HyperConnection,
    HyperSequential,
    MoE,
    ReduceStreams,
    SinglePassSequential,
    SwiGLU,
    expand_streams,
    parts,
)
from mhc.nn.parts import Balancer, Loss, Score, Selector, Spec
from mhc.ops import checks
from mhc.ops.cross_entropy import IGNORE_INDEX

STREAM_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
MOE_KEYWORDS = (
    *("num_experts", "top_k", "hidden_dim", "shared_experts", "quant", "swiglu_limit"),
    *("score", "select", "renormalize", "routed_scale", "losses", "balancer", "capacity_factor", "drop_by"),
    *("drop_in_eval", "expert_quant", "experts"),
)


class Transformer(nn.Module):
    """ids [B, T] -> logits [B, T, vocab_size], with RMSNorm, rotary positions and mixtures of experts.

    kv_heads: grouped-query attention, with this many keys and values; by default one for each head.
    qk_norm: an RMSNorm on each head's query and key. tie_embeddings: the head uses the embedding's weight.
    dense_layers: this many of the first layers have one SwiGLU of `dense_hidden_dim` in place of the MoE.
        By default it is as wide as the experts that one token uses.
    connection: "residual", or a kind of `HyperConnection`. For one seed, all get the same other weights.
        Or a subclass of your own, or its `{"_target_": ...}`.
    single_pass: DeepSeek-V4.1's form of the connections; see `SinglePassSequential`.
    recompute: replay the streams in backward instead of keeping them; see `HyperSequential`.
    stream_dtype: "float32", "bfloat16" or "float16"; by default the embedding's.
    learned_reduce: end with DeepSeek-V4's learned head instead of the streams' mean.
    hash_layers: this many of the first MoE layers route by token id.
    The keywords from `num_experts` to `swiglu_limit` are `MoE`'s. `config` holds them all as plain data.
    """

    def __init__(
        self,
        vocab_size: int = 257,
        dim: int = 128,
        layers: int = 2,
        heads: int = 4,
        *,
        kv_heads: int | None = None,
        qk_norm: bool = False,
        tie_embeddings: bool = False,
        dense_layers: int = 0,
        dense_hidden_dim: int | None = None,
        connection: Spec | type[HyperConnection] = "mhc",
        single_pass: bool = False,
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
        expert_quant: str = "none",
        experts: Callable[..., Any] | Spec | None = None,
        score: Score | Spec = "softmax",
        select: Selector | Spec = "top-k",
        renormalize: bool = True,
        routed_scale: float = 1.0,
        losses: Sequence[Loss | Spec] | None = ("balance",),
        balancer: Balancer | Spec | None = "loss-free",
        capacity_factor: float | None = None,
        drop_by: str = "position",
        drop_in_eval: bool = False,
        swiglu_limit: float | None = None,
        hash_layers: int = 0,
        rope_base: float = 10_000.0,
        init_std: float = 0.02,
    ) -> None:
        keywords = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        self.config = _checked(keywords)

        self.embedding = nn.Embedding(vocab_size, dim)
        branches: list[nn.Module] = []
        for layer in range(layers):
            branches.append(AttentionBranch(dim, heads, kv_heads, qk_norm))
            moe = {name: parts.for_one_layer(keywords[name]) for name in MOE_KEYWORDS}
            if layer < dense_layers:
                branches.append(
                    DenseBranch(dim, dense_hidden_dim or (top_k + shared_experts) * hidden_dim, swiglu_limit)
                )
            else:
                if layer < dense_layers + hash_layers:
                    moe["select"] = HashTable(vocab_size, seed=layer)
                branches.append(MoEBranch(MoE(dim, **moe)))
        self.sublayers: ResidualSequential | HyperSequential
        if connection == "residual":
            self.sublayers, self.reduce = ResidualSequential(map(Residual, branches)), None
        else:
            options: dict[str, Any] = {"streams": streams, "sinkhorn_iters": sinkhorn_iters}
            connections = (_connection(connection, dim, b, layer_index=i, **options) for i, b in enumerate(branches))
            stack = SinglePassSequential if single_pass else HyperSequential
            self.sublayers = stack(*connections, recompute=recompute)
            self.reduce = None if single_pass else ReduceStreams(dim, streams, learned_reduce)
        self.norm = RMSNorm(dim)
        self.head: nn.Module = TiedHead(self.embedding) if tie_embeddings else Head(dim, vocab_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise everything, as after `to_empty`. Matrices that write to the streams shrink with depth."""
        theirs = [layer.experts for layer in self.modules() if isinstance(layer, MoE) and layer.own_experts]
        inside = {module for experts in theirs for module in experts.modules()}
        for module in self.modules():
            if isinstance(module, nn.Embedding | Linear | Experts | SwiGLU) and module not in inside:
                for weight in module.parameters():
                    nn.init.normal_(weight, std=self.config["init_std"])
            elif hasattr(module, "reset_parameters") and not isinstance(module, MoE | Transformer):
                module.reset_parameters()  # type: ignore[operator]
        as_they_chose = {weight for experts in theirs for weight in experts.parameters()}
        with torch.no_grad():
            for name, weight in self.named_parameters():
                if name.endswith((".out.weight", ".down")) and weight not in as_they_chose:
                    weight.div_((2 * self.config["layers"]) ** 0.5)

    def forward(
        self,
        ids: Tensor,
        cache: KVCache | None = None,
        *,
        mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Tensor:
        """The logits, or with `targets` their `loss`. With a `cache`, ids are the tokens that follow those it holds.

        mask [B, T]: True on real tokens. Nothing attends to the others, and their logits mean nothing.
        document_ids [B, T]: a token attends only within its run of equal ids, where positions start again.
        """
        x = self.embed(ids, mask)
        context = self.context(ids, x, cache, mask=mask, document_ids=document_ids)
        x = self.sublayers(x, context)
        if cache is not None:
            cache.length += ids.shape[1]
        return self.predict(x, targets, mask)

    def loss(
        self, ids: Tensor, targets: Tensor, *, mask: Tensor | None = None, document_ids: Tensor | None = None
    ) -> Tensor:
        """The mean cross-entropy of `targets` [B, T], the token after each id, without ever holding all the logits.

        Padding and targets of -100 are left out; if nothing is left the loss is 0. It has no auxiliary loss.
        """
        return self(ids, mask=mask, document_ids=document_ids, targets=targets)  # A call, so that FSDP's hooks run.

    def embed(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """What the first sublayer takes: [B, T, streams, dim], or [B, T, dim] for a plain residual."""
        config = self.config
        checks.indices("ids", ids)
        if ids.ndim != 2:
            raise UsageError(f"ids must be [batch, length], not {list(ids.shape)}")
        if mask is not None:
            ids = ids * checked_mask(mask, ids)  # Padding may hold any id.
        try:
            x = self.embedding(ids)
        except IndexError as error:
            raise UsageError(f"ids must be from 0 to {config['vocab_size'] - 1}, the vocabulary's size") from error
        if config["stream_dtype"] is not None:
            x = x.to(getattr(torch, config["stream_dtype"]))
        return x if config["connection"] == "residual" else expand_streams(x, config["streams"])

    def context(
        self,
        ids: Tensor,
        like: Tensor,
        cache: KVCache | None = None,
        *,
        mask: Tensor | None = None,
        document_ids: Tensor | None = None,
    ) -> Context:
        """What every sublayer is given beside streams like `like`. It uses no weights."""
        mask = None if mask is None else checked_mask(mask, ids)
        if document_ids is not None:
            check_documents(document_ids, ids)
        start, length = 0 if cache is None else cache.length, ids.shape[1]
        rope = self.config["dim"] // self.config["heads"], self.config["rope_base"], like
        real, documents = (mask, document_ids) if cache is None else cache.follow(ids, mask, document_ids)
        if real is None and documents is None:
            return Context(ids, rotations(start, length, *rope), cache)
        positions, packing = pack(real, documents, cached=start > 0)
        cos, sin = (table[positions[:, None, start:]] for table in rotations(0, start + length, *rope))
        return Context(ids, (cos, sin), cache, mask, packing)

    def predict(self, x: Tensor, targets: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """The last sublayer's output -> logits, or the loss of `targets`."""
        h = self.norm(x if self.reduce is None else self.reduce(x))
        if targets is None:
            return self.head(h)
        checks.indices("targets", targets)
        checks.shape("targets", targets, h.shape[:2], h)
        if mask is not None:
            targets = torch.where(mask.bool(), targets, IGNORE_INDEX)
        if isinstance(self.head, Head | TiedHead):
            return self.head(h, targets)
        logits = self.head(h).flatten(0, 1).float()  # A user's own head, or ours inside an adapter.
        return F.cross_entropy(logits, targets.flatten().long(), reduction="sum") / (
            targets != IGNORE_INDEX
        ).sum().clamp(min=1)


def _connection(kind: Any, dim: int, branch: nn.Module, **options: Any) -> HyperConnection:
    if isinstance(kind, str):
        return HyperConnection(dim, branch, kind=kind, **options)
    make, keywords = parts.resolve(kind) if parts.is_target(kind) else (kind, {})
    return make(dim, branch, **options | keywords)


def _checked(keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords as plain data, after the checks that no layer makes."""
    for name in ("vocab_size", "dim", "layers", "heads", "top_k", "hidden_dim"):
        checks.integer(name, keywords[name])
    for name in ("recompute", "learned_reduce", "qk_norm", "tie_embeddings", "single_pass"):
        checks.one_of(name, keywords[name], (True, False))
    for name in ("rope_base", "init_std"):
        checks.number(name, keywords[name])
    for name in ("hash_layers", "dense_layers"):
        checks.integer(name, keywords[name], 0, keywords["layers"])
    for name in ("kv_heads", "dense_hidden_dim"):
        if keywords[name] is not None:
            checks.integer(name, keywords[name])
    if keywords["heads"] % (keywords["kv_heads"] or 1):
        raise UsageError(f"kv_heads ({keywords['kv_heads']}) must divide heads ({keywords['heads']})")
    checks.integer("shared_experts", keywords["shared_experts"], 0)
    if not (parts.is_target(keywords["connection"]) or isinstance(keywords["connection"], type)):
        checks.one_of("connection", keywords["connection"], ("residual", *KINDS))
    if keywords["single_pass"] and (keywords["connection"] == "residual" or keywords["learned_reduce"]):
        raise UsageError(
            "single_pass needs streams, and collapses them itself: drop connection=residual and learned_reduce"
        )
    if keywords["dim"] % (2 * keywords["heads"]):
        raise UsageError(
            f"dim ({keywords['dim']}) must be a multiple of 2 * heads ({keywords['heads']}), for rotary positions"
        )

    dtype = keywords["stream_dtype"]
    if dtype is not None:
        dtype = str(dtype).removeprefix("torch.")
        dtype = next((long for long, short in STREAM_DTYPES.items() if dtype == short), dtype)
        checks.one_of("stream_dtype", dtype, STREAM_DTYPES)
    return keywords | {
        "stream_dtype": dtype,
        **{
            name: parts.recorded(name, keywords[name])
            for name in ("connection", "experts", "score", "select", "balancer")
        },
        "losses": [parts.recorded("losses", loss) for loss in parts.as_list(keywords["losses"])],
    }
