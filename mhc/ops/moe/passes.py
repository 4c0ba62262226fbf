"""The experts' one forward and one backward: sort the tokens by expert, run SwiGLU, and sum each token's rows.

Backward needs only the tokens and the pre-activations. It gathers the tokens again, and takes the routing
weights' gradient from the hidden activation, so neither the experts' input rows nor their output rows are kept.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc.backends.interface import Bins, Plan
from mhc.backends.portable.routing import take, widen
from mhc.ops.moe import steps
from mhc.ops.moe.steps import Codes

Work = Callable[[], Tensor]


class Settings(NamedTuple):
    """The last arguments of the routed ops."""

    slots: int | None
    quant: str
    expert_quant: str
    limit: float | None
    request: str


class Passes:
    """One call's tokens x [T, dim], with their codes and scales if they came quantised, and how they are sorted.

    The first gather sorts, and the rest use its plan.
    """

    plan: Plan

    def __init__(
        self,
        x: Tensor,
        codes: Tensor | None,
        scales: Tensor | None,
        expert_idx: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        settings: Settings,
        plan: Any = None,
    ) -> None:
        self.x, self.tokens = x, x if codes is None or scales is None else Codes(codes, scales, x.dtype)
        self.expert_idx, self.weights, self.gate_up, self.down, self.plan = expert_idx, weights, gate_up, down, plan
        slots, self.quant, self.expert_quant, self.limit, self.request = settings
        self.bins = Bins(len(down), 0, len(down), kept=slots, zeroed=False)
        self.fused = steps.fuses(self.request, x.device)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output [T, dim], and the pre-activations [R, 2*hidden]."""
        rows = self.first_operand()
        pre = self.matmul(rows, self.gate_up, True)
        if self.fused and self.expert_quant != "none":
            backend = steps.activator(self.request, pre, self.limit, self.expert_quant)
            rows = _coded(backend.quantized_swiglu(pre, self.limit, self.expert_quant), pre.dtype)
        else:
            rows = steps.activator(self.request, pre, self.limit).swiglu(pre, self.limit)
        rows = self.matmul(rows, self.down, True)
        return self.summed(rows, self.weights), pre

    def backward(self, grad: Tensor, pre: Tensor, when: Callable[[Work], Any]) -> tuple[Any, ...]:
        """The gradients of x, weights, gate_up and down.

        The matmul for each of the last two is given to `when`, which runs it, drops it or keeps it for later.
        """
        rows = self.rows(grad) if self.expert_quant == "none" else self.codes(grad, self.down)
        dpre, operand, hidden, dweights = self.swiglu_backward(self.matmul(rows, self.down, False), pre)
        left = _held(rows) if isinstance(rows, Tensor) else partial(self.rows, grad)
        ddown = when(partial(self.gradient, self.down, left, _held(hidden)))
        del rows, left, hidden  # T*k rows each, freed before the next are made.
        dgate_up = when(partial(self.gradient, self.gate_up, _held(dpre), self.inputs))
        dx = self.summed(self.matmul(operand, self.gate_up, False), torch.ones_like(self.weights))
        return dx, dweights.view(self.weights.shape), dgate_up, ddown

    def first_operand(self) -> Tensor | Codes:
        """The input rows as the first matmul takes them."""
        if self.expert_quant != "none" and self.quant in ("none", self.expert_quant):
            return self.codes(self.tokens, self.gate_up.mT)
        if self.expert_quant != "none" and self.fused:  # Both roundings are done once a token, not once a row.
            return self.codes(self._rounded_tokens(), self.gate_up.mT)
        return self.inputs()

    def _rounded_tokens(self) -> Tensor:
        if isinstance(self.tokens, Codes):
            return widen(*self.tokens[:3])
        # A dispatch that leaves each token where it is rounds them in one pass.
        x, bins = self.tokens.contiguous(), Bins(1, 0, 1)
        place = torch.arange(len(x), dtype=torch.int32, device=x.device)
        backend, plan = steps.dispatcher(self.request, x, 1, bins, self.quant), Plan(place, place, place[:0])
        return backend.dispatch(x, place[:, None], bins, self.quant, dequantize=True, plan=plan)[0]

    def swiglu_backward(self, grad: Tensor, pre: Tensor) -> tuple[Tensor, Tensor | Codes, Tensor, Tensor]:
        """pre's gradient, plain and as the next matmul takes it; the weighted hidden rows; the weights' gradient."""
        weights, (dest, order, _) = self.weights.flatten(), self.plan
        if not self.fused:
            backend = steps.activator(self.request, pre, self.limit)
            dpre, hidden, dweights = backend.swiglu_backward(grad, pre, take(weights, order), self.limit)
            return dpre, dpre, hidden, take(dweights, dest)
        backend = steps.activator(self.request, pre, self.limit, self.expert_quant)
        dpre, hidden, dweights, *coded = backend.slot_swiglu_backward(
            grad, pre, weights, order, self.limit, self.expert_quant
        )
        return dpre, _coded(coded, dpre.dtype) if coded else dpre, hidden, dweights

    def matmul(self, rows: Tensor | Codes, weight: Tensor, transpose: bool) -> Tensor:
        ends = self.ends if self.expert_quant == "none" else None
        return steps.matmul(self.request, rows, weight, self.plan.counts, transpose, self.expert_quant, ends)

    def gradient(self, weight: Tensor, left: Work, right: Work) -> Tensor:
        return steps.weight_gradient(self.request, left(), right(), weight, self.plan.counts, self.ends)

    @cached_property
    def ends(self) -> Tensor | None:
        return self.plan.counts.cumsum(0, dtype=torch.int32) if self.fused else None

    def inputs(self) -> Tensor:
        """The experts' input rows, rounded to `quant` unless they are codes already."""
        if isinstance(self.tokens, Tensor):
            return self._dispatch(self.tokens.contiguous(), self.quant, True)[0]
        return self.rows(widen(*self.tokens[:3]))

    def rows(self, x: Tensor) -> Tensor:
        return self._dispatch(x, "none", True)[0]

    def codes(self, x: Tensor | Codes, matrices: Tensor) -> Codes:
        """Quantised rows, for a matmul with `matrices`. Where that can gather them itself, they stay tokens."""
        top_k, quant = self.expert_idx.shape[1], self.expert_quant
        x = x.contiguous() if isinstance(x, Tensor) else x
        if self.fused:
            if isinstance(x, Tensor):
                x = _coded(steps.quantizer(self.request, x, matrices, quant).quantize_rows(x, quant), x.dtype)
            if self.plan is None:
                sorter = steps.dispatcher(self.request, self.x, top_k, self.bins, "none")
                self.plan = sorter.sort_slots(self.expert_idx, self.bins)
            return x._replace(order=self.plan.order, top_k=top_k)
        if isinstance(x, Tensor):
            return _coded(self._dispatch(x, quant, False), x.dtype)
        scales = self.rows(x.scales[:, None])[:, 0]
        codes = x.codes.view(torch.int8).index_select(0, self.plan.order // top_k)
        return Codes(codes.view(x.codes.dtype), scales, x.dtype)

    def summed(self, rows: Tensor, weights: Tensor) -> Tensor:
        dest = self.plan.dest.view(weights.shape)
        return steps.combiner(self.request, rows, dest).combine(rows, dest, weights)

    def _dispatch(self, x: Tensor, quant: str, dequantize: bool) -> tuple[Tensor, Tensor]:
        backend = steps.dispatcher(self.request, x, self.expert_idx.shape[1], self.bins, quant)
        rows, scales, self.plan = backend.dispatch(
            x, self.expert_idx, self.bins, quant, dequantize=dequantize, plan=self.plan
        )
        return rows, scales


def _coded(quantized: Sequence[Tensor], dtype: torch.dtype) -> Codes:
    codes, scales = quantized
    return Codes(codes, scales, dtype)


def _held(rows: Tensor) -> Work:
    return lambda: rows
