"""The ops of the reference model that only the CPU needs, where torch runs them as chains of small ones."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mhc.backends import choose, portable, requested
from mhc.backends.interface import Call, compute_dtype
from mhc.ops.library import like, op
from mhc.ops.streams import by_token

LONGEST_FUSED = 1024  # tokens. A head's keys and values must stay in cache; past that, torch's attention tiles better.


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [..., dim] and weight [dim], in one dtype."""
    return norm_op(by_token(x, 1), weight, eps, requested())[0].view(x.shape)


def _normer(request: str, x: Tensor) -> ModuleType:
    return choose(request, Call("rms_norm", x.device, x.dtype, *x.shape))


@op("rms_norm")
def norm_op(x: Tensor, weight: Tensor, eps: float, request: str) -> tuple[Tensor, Tensor]:
    return _normer(request, x).rms_norm(x, weight, eps)


@op("rms_norm_backward")
def norm_backward_op(grad: Tensor, x: Tensor, weight: Tensor, inv_rms: Tensor, request: str) -> tuple[Tensor, Tensor]:
    return _normer(request, x).rms_norm_backward(grad, x, weight, inv_rms)


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.request = inputs[-1]


norm_op.register_fake(lambda x, *_: (*like(x), x.new_empty(x.shape[0], dtype=compute_dtype(x.dtype))))
norm_backward_op.register_fake(lambda grad, x, weight, *_: like(x, weight))
norm_op.register_autograd(
    lambda ctx, grad, _: (*norm_backward_op(grad, *ctx.saved_tensors, ctx.request), None, None), _save_norm
)


def attention_is_fused(qkv: Tensor, kv_heads: int) -> bool:
    """Whether `attention` has a kernel that beats torch's here. Each thread needs a key-value head of its own."""
    if torch.compiler.is_compiling() or not qkv.is_cpu or qkv.dtype == torch.float64:
        return False
    suits = 0 < qkv.shape[1] <= LONGEST_FUSED and len(qkv) * kv_heads >= torch.get_num_threads()
    return suits and _attender(requested(), qkv) is not portable


def attention(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Rotary, causal attention in fp32: qkv [B, T, heads + 2*kv_heads, head_dim] -> [B, T, heads, head_dim]."""
    return attention_op(qkv.to(cos.dtype), cos, sin, heads, requested())[0].to(qkv.dtype)


def _attender(request: str, qkv: Tensor) -> ModuleType:
    return choose(request, Call("attention", qkv.device, compute_dtype(qkv.dtype), qkv.shape[1], qkv.shape[3]))


@op("attention")
def attention_op(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, request: str) -> tuple[Tensor, Tensor]:
    return _attender(request, qkv).attention(qkv, cos, sin, heads)


@op("attention_backward")
def attention_backward_op(
    grad: Tensor, qkv: Tensor, cos: Tensor, sin: Tensor, out: Tensor, log_sums: Tensor, request: str
) -> Tensor:
    return _attender(request, qkv).attention_backward(grad, qkv, cos, sin, out, log_sums)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.request = inputs[-1]


@attention_op.register_fake
def _(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, request: str) -> tuple[Tensor, Tensor]:
    batch, length, _, dim = qkv.shape
    return qkv.new_empty(batch, length, heads, dim), qkv.new_empty(batch, heads, length)


attention_backward_op.register_fake(lambda grad, qkv, *_: like(qkv)[0])
attention_op.register_autograd(
    lambda ctx, grad, _: (attention_backward_op(grad, *ctx.saved_tensors, ctx.request), *[None] * 4), _save_attention
)
attention_op.flops = lambda qkv, cos, sin, heads, _: 4 * len(qkv) * heads * len(cos) * cos.numel()
attention_backward_op.flops = lambda grad, qkv, cos, *_: 10 * grad.numel() * len(cos)


@op("top_k")
def top_k_op(scores: Tensor, k: int, request: str) -> Tensor:
    return choose(request, Call("top_k", scores.device, scores.dtype, len(scores), scores.shape[1], top_k=k)).top_k(
        scores, k
    )


top_k_op.register_fake(lambda scores, k, _: scores.new_empty(scores.shape[0], k, dtype=torch.int64))
