"""Experts that are shared out over ranks.

The arithmetic is `ops.routed_swiglu`'s, with two differences. An arriving row has most of its k experts elsewhere,
so only the slots held here get a row. And backward keeps the tokens as they arrived, as codes.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from mhc.backends import requested
from mhc.backends.interface import Bins, compute_dtype
from mhc.backends.portable.routing import sort_slots, take
from mhc.nn import Experts
from mhc.ops import checks
from mhc.ops.experts import activator, for_products, multiplier
from mhc.ops.library import full_precision
from mhc.ops.routing import check_tokens, combiner
from mhc.parallel import wire
from mhc.parallel.exchange import Exchange
from mhc.parallel.parameters import SHARD, local


class ShardedExperts(Experts):
    """Takes the place of `whole`, whose weights are by now DTensors split by expert.

    quantize_all: `quant` holds for the outputs and for both gradients too, not only for the tokens.
    """

    def __init__(self, whole: Experts, quantize_all: bool) -> None:
        nn.Module.__init__(self)  # Experts' own would draw new weights.
        self.dim, self.hidden_dim, self.limit = whole.dim, whole.hidden_dim, whole.limit
        self.num_experts, self.quant, self.quantize_all = whole.num_experts, whole.quant, quantize_all
        self.gate_up, self.down = whole.gate_up, whole.down
        self.train(whole.training)

    @torch.compiler.disable  # The shapes in here depend on the routing.
    def forward(self, x: Tensor, expert_idx: Tensor, weights: Tensor) -> Tensor:
        """x [T, dim], with ids and weights [T, k] -> [T, dim]. T may differ between ranks, and may be 0."""
        check_tokens(x, expert_idx)
        checks.shape("weights", weights, expert_idx.shape, x)
        assert isinstance(self.down, DTensor)
        x, gate_up, down = for_products(x, local(self.gate_up), local(self.down))
        exchange = Exchange(expert_idx, len(down), self.down.device_mesh.get_group(SHARD), requested())
        settings = (self.quant, self.quant if self.quantize_all else "none", self.limit)
        with full_precision(x.device):
            return _Routed.apply(x.contiguous(), weights.to(compute_dtype(x.dtype)), gate_up, down, exchange, *settings)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quantize_all={self.quantize_all}"


class _Routed(torch.autograd.Function):
    """Send, compute, collect. A rank with no tokens does all three on empty tensors: the others wait for it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        exchange: Exchange,
        token_quant: str,
        other_quant: str,
        limit: float | None,
    ) -> Tensor:
        request = exchange.request
        tokens, (weights, ids) = exchange.send(x, token_quant, [weights[exchange.tokens], exchange.ids])
        dest, order, counts = sort_slots(ids, Bins(len(down), 0, len(down)))
        dest, order = dest.view(ids.shape), order[: exchange.slots]

        rows = wire.decode(tokens, x.dtype).index_select(0, order // ids.shape[1])
        pre = multiplier(request, rows, gate_up).grouped_mm(rows, gate_up.mT, counts)
        rows = activator(request, pre, limit).swiglu(pre, limit)
        rows = multiplier(request, rows, down).grouped_mm(rows, down.mT, counts)
        rows = combiner(request, rows, dest).combine(rows, dest, weights)

        ctx.save_for_backward(weights, gate_up, down, pre, dest, order, counts, *tokens)
        ctx.settings = exchange, other_quant, limit
        return exchange.collect(rows, other_quant)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, gate_up, down, pre, dest, order, counts, *tokens = ctx.saved_tensors
        exchange, quant, limit = ctx.settings
        request, source = exchange.request, order // dest.shape[1]
        first, second = multiplier(request, pre, gate_up), multiplier(request, pre, down)
        dgate_up = ddown = None
        with full_precision(grad.device):
            rows = wire.decode(exchange.send(grad.contiguous(), quant)[0], grad.dtype).index_select(0, source)
            dpre, hidden, dweights = activator(request, pre, limit).swiglu_backward(
                second.grouped_mm(rows, down, counts), pre, weights.flatten()[order], limit
            )
            if ctx.needs_input_grad[3]:
                ddown = second.grouped_mm_weight(rows, hidden, counts)
            del rows, hidden
            if ctx.needs_input_grad[2]:
                dgate_up = first.grouped_mm_weight(
                    dpre, wire.decode(tokens, grad.dtype).index_select(0, source), counts
                )
            rows = first.grouped_mm(dpre, gate_up, counts)
            rows = combiner(request, rows, dest).combine(rows, dest, torch.ones_like(weights))
            dx, (dweights,) = exchange.collect(rows, quant, [take(dweights, dest.flatten()).view(dest.shape)])
        return dx, dweights, dgate_up, ddown, None, None, None, None
