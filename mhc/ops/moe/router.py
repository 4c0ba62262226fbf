"""The router's two ops: its projection, and all that follows from the logits. Shapes are the portable back end's."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mhc import private
from mhc.backends import choose, portable, requested
from mhc.backends.interface import Call, Gating
from mhc.ops.library import like, op


def route(logits: Tensor, bias: Tensor, real: Tensor, given: Tensor | None, gating: Gating) -> tuple[Tensor, ...]:
    """weights, scores, loss, chosen and counts. The first three have gradients."""
    if private.exporting():  # An export holds torch's own ops.
        return portable.route(logits, bias, real, given, gating)[:5]
    return route_op(logits, bias, real, given, *gating, requested())[:5]


def _router(request: str, logits: Tensor, gating: Gating) -> ModuleType:
    form = gating._replace(scale=2.0, balance=1.0, z=1.0)  # No kernel is built for these, and they may have a schedule.
    tokens, experts = logits.shape
    return choose(request, Call("route", logits.device, logits.dtype, tokens, experts, top_k=gating.top_k, gating=form))


def _fake(logits: Tensor, real: Tensor, top_k: int) -> tuple[Tensor, ...]:
    (tokens, experts), new = logits.shape, logits.new_empty
    integers = new(tokens, top_k, dtype=torch.int64), new(experts, dtype=torch.int64)
    return new(tokens, top_k), like(logits), new(()), *integers, new(real.shape[0], experts + 1)


@op("route", _fake)
def route_op(
    logits: Tensor, bias: Tensor, real: Tensor, given: Tensor | None,
    top_k: int, score: str, groups: int, keep: int, renormalize: bool, constant_total: bool,
    scale: float, balance: float, z: float, request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    gating = Gating(top_k, score, groups, keep, renormalize, constant_total, scale, balance, z)
    return _router(request, logits, gating).route(logits, bias, real, given, gating)


@op("route_backward", lambda logits: like(logits))
def route_backward_op(
    dweights: Tensor, dscores: Tensor | None, dloss: Tensor | None,
    logits: Tensor, real: Tensor, chosen: Tensor, slopes: Tensor,
    top_k: int, score: str, groups: int, keep: int, renormalize: bool, constant_total: bool,
    scale: float, balance: float, z: float, request: str,
) -> Tensor:  # fmt: skip
    gating = Gating(top_k, score, groups, keep, renormalize, constant_total, scale, balance, z)
    backend = _router(request, logits, gating)
    return backend.route_backward(dweights, dscores, dloss, logits, real, chosen, slopes, gating)


def _save_route(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[3:])
    ctx.save_for_backward(inputs[0], inputs[2], output[3], output[5])
    ctx.settings = inputs[4:]


def _route_backward(ctx: Any, dweights: Tensor | None, dscores: Any, dloss: Any, *_: Any) -> tuple[Any, ...]:
    logits, real, chosen, slopes = ctx.saved_tensors
    dweights = logits.new_zeros(chosen.shape) if dweights is None else dweights
    dlogits = route_backward_op(dweights, dscores, dloss, logits, real, chosen, slopes, *ctx.settings)
    return dlogits, *[None] * (3 + len(ctx.settings))


route_op.register_autograd(_route_backward, _save_route)


def _multiplier(request: str, x: Tensor, weight: Tensor) -> ModuleType:
    call = Call("wide_matmul", x.device, x.dtype, len(x), x.shape[1], out_dim=len(weight), branch_dtype=weight.dtype)
    return choose(request, call)


def _flops(x: Tensor, weight: Tensor) -> int:
    return 2 * x.shape[0] * weight.numel()


@op("router_logits", lambda x, weight: x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32), flops=_flops)
def logits_op(x: Tensor, weight: Tensor, request: str) -> Tensor:
    """bf16 x [T, dim], fp32 or bf16 weight [E, dim] -> fp32 [T, E]. Backward keeps x as it is."""
    return _multiplier(request, x, weight).wide_matmul(x, weight.T, torch.float32)


@op("router_logits_backward", lambda x, weight, of_weight: like(weight if of_weight else x), flops=_flops)
def logits_backward_op(grad: Tensor, x: Tensor, weight: Tensor, of_weight: bool, request: str) -> Tensor:
    multiply = _multiplier(request, x, weight).wide_matmul
    return multiply(grad.T, x, weight.dtype) if of_weight else multiply(grad, weight, x.dtype)


def _save_logits(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.request = inputs[2]


def _logits_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved, wanted = ctx.saved_tensors, zip((False, True), ctx.needs_input_grad, strict=False)
    return *(logits_backward_op(grad, *saved, which, ctx.request) if want else None for which, want in wanted), None


logits_op.register_autograd(_logits_backward, _save_logits)
