"""The router: scores, a choice of experts, their weights, and what balancing needs to remember."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from mhc.backends.interface import compute_dtype
from mhc.errors import UsageError
from mhc.nn import parts
from mhc.nn.balancing import BalanceLoss
from mhc.nn.parts import Balancer, Loss, Selector, Spec
from mhc.nn.precision import KeepsFloat32, assign, wide_empty
from mhc.nn.recomputation import first_pass_only, graph_withheld, recomputing
from mhc.nn.selection import HashTable, Routing, count_slots, drop_overflow
from mhc.ops import checks
from mhc.ops.library import full_precision

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    # The floor keeps the root's gradient finite where softplus underflows.
    "sqrt-softplus": lambda logits: F.softplus(logits).clamp(min=1e-30).sqrt(),
}


class Router(KeepsFloat32):
    """x [..., length, dim] -> a `Routing` of its T tokens, computed in fp32.

    score: "softmax", "sigmoid" or "sqrt-softplus".
    select, losses, balancer: parts, or their specs, such as `{"name": "groups", "groups": 8, "keep": 4}`.
    renormalize, routed_scale: a token's weights are its chosen scores, made to sum to 1, times the scale.
    capacity_factor, drop_by: an expert keeps at most this many times its even share of the real tokens'
        slots, by "position" (the first) or by "score" (those of highest weight).
    """

    bias: Tensor
    table: Tensor

    def __init__(
        self,
        dim: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        select: Selector | Spec = "top-k",
        renormalize: bool = True,
        routed_scale: float = 1.0,
        losses: Sequence[Loss | Spec] | None = ("balance",),
        balancer: Balancer | Spec | None = "loss-free",
        capacity_factor: float | None = None,
        drop_by: str = "position",
    ) -> None:
        super().__init__()
        checks.whole("dim", dim)
        checks.whole("num_experts", num_experts)
        checks.whole("top_k", top_k, 1, num_experts)
        checks.one_of("score", score, SCORES)
        checks.one_of("renormalize", renormalize, (True, False))
        checks.number("routed_scale", routed_scale)
        checks.one_of("drop_by", drop_by, ("position", "score"))
        if capacity_factor is not None:
            checks.number("capacity_factor", capacity_factor)
        self.dim, self.num_experts, self.top_k, self.score = dim, num_experts, top_k, score
        self.renormalize, self.routed_scale = renormalize, routed_scale
        self.capacity_factor, self.drop_by = capacity_factor, drop_by
        self.select: Selector = parts.build("select", select)
        self.select.check(num_experts, top_k)
        self.losses = parts.build_losses(losses)
        self.balancer: Balancer | None = None if balancer is None else parts.build("balancer", balancer)

        self.weight = nn.Parameter(torch.empty(num_experts, dim))
        self.register_buffer("bias", wide_empty(num_experts))
        if isinstance(self.select, HashTable):
            self.register_buffer("table", torch.empty(self.select.vocab_size, top_k, dtype=torch.int64))
            self.balancer = None  # No bias can move a fixed choice.

        # Not buffers, which DDP would overwrite with rank 0's.
        self.load: Tensor | None = None  # the balancer's counts since the bias last moved
        self.global_load: Tensor | None = None  # slots per expert in this step, over all ranks
        self.loss: Tensor | None = None  # the latest training forward's weighted losses
        self.loss_lacks_graph = False
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        self.bias.zero_()
        if isinstance(self.select, HashTable):
            assign(self.table, self.select.table(self.num_experts, self.top_k))

    def keeps_float32(self, tensor: Tensor) -> bool:
        return tensor is self.bias

    def forward(self, x: Tensor, mask: Tensor | None = None, *, token_ids: Tensor | None = None) -> Routing:
        """`mask` (True on real tokens) and `token_ids` have x's leading shape. Masked tokens must be finite."""
        dtype, length = compute_dtype(x.dtype), x.shape[-2] if x.ndim > 1 else 1
        sequences = math.prod(x.shape[:-2])
        with full_precision(x.device):
            logits = F.linear(x.reshape(sequences * length, self.dim).to(dtype), self.weight.to(dtype))
            scores = SCORES[self.score](logits)
            chosen = self._choose(scores.detach(), mask, token_ids)
            weights = scores.gather(1, chosen)
            if self.renormalize:
                weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
            if self.routed_scale != 1:
                weights = weights * self.routed_scale

            if mask is None:
                real = torch.ones(sequences, length, dtype=torch.bool, device=x.device)
            else:
                real, chosen = mask.reshape(sequences, length), torch.where(mask.reshape(-1, 1), chosen, -1)
            routing = Routing(
                self._within_capacity(chosen, weights.detach(), real), weights, chosen, logits, scores, real
            )
            if self.training:
                self._remember(routing)
        return routing

    def _choose(self, scores: Tensor, mask: Tensor | None, token_ids: Tensor | None) -> Tensor:
        if not isinstance(self.select, HashTable):
            return self.select(scores + self.bias, self.top_k)
        if token_ids is None:
            raise UsageError("hash routing needs the tokens' ids: call the layer with token_ids=")
        ids = (token_ids if mask is None else torch.where(mask, token_ids, 0)).flatten()
        try:
            return self.table.index_select(0, ids)
        except (IndexError, RuntimeError) as error:
            raise UsageError(
                f"token_ids must be from 0 to {len(self.table) - 1}, the hash table's size: {error}"
            ) from error

    def _within_capacity(self, chosen: Tensor, weights: Tensor, real: Tensor) -> Tensor:
        if self.capacity_factor is None:
            return chosen
        share = real.sum() * self.top_k * self.capacity_factor / self.num_experts
        capacity = (share * (1 - 1e-6)).ceil()  # Rounding must not push a whole share up by one.
        chosen = torch.where(weights.isnan(), -1, chosen)  # A NaN token takes no other's place.
        return drop_overflow(chosen, weights if self.drop_by == "score" else None, capacity, self.num_experts)

    def _remember(self, routing: Routing) -> None:
        repeated = recomputing()
        if not repeated and self.balancer is not None:
            self.load = _add(self.load, self.balancer.observe(routing, self.bias))
        if not repeated and any(isinstance(loss, BalanceLoss) and loss.scope == "global" for loss in self.losses):
            counts = count_slots(routing.chosen.flatten(), self.num_experts).contiguous()
            if dist.is_available() and dist.is_initialized():
                dist.all_reduce(counts)
            self.global_load = _add(self.global_load, counts)
        if self.losses:
            # A recomputation works this out too: checkpointing expects the same saved tensors.
            terms = [loss.weight * loss(routing, self.global_load) for loss in self.losses]
            if not repeated:
                self.loss, self.loss_lacks_graph = sum(terms[1:], terms[0]), graph_withheld()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no part in the original's autograd graph."""
        return super().__getstate__() | {"loss": None}

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={getattr(self, key)!r}" for key in ("dim", "num_experts", "top_k", "score", "select"))


def _add(total: Tensor | None, counts: Tensor) -> Tensor:
    counts = first_pass_only(counts)
    return counts if total is None else total.to(counts.device) + counts
