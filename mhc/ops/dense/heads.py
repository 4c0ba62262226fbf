"""Attention's ops that only an accelerator's back end has kernels for. `backends.portable` gives their shapes."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mhc.backends import choose, portable, requested
from mhc.backends.interface import Call, compute_dtype
from mhc.ops.dense.fused import has_kernel
from mhc.ops.library import by_token, like, op


def rotate_qk(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, weights: tuple[Tensor, Tensor] | None = None, eps: float = 0.0
) -> tuple[Tensor, ...]:
    """qkv [B, T, heads + 2*kv_heads, head_dim] -> q, k and v, with q and k normed by `weights` and then rotated.

    cos and sin are [T, head_dim], or [B, 1, T, head_dim] where each row has its own positions.
    """
    tables = by_token(cos, 1), by_token(sin, 1)
    *parts, _ = rotate_op(by_token(qkv, 2), *tables, *(weights or (None, None)), heads, eps, requested())
    return tuple(part.unflatten(0, qkv.shape[:2]) for part in parts)


def _rotator(request: str, x: Tensor, heads: int, kv_heads: int, weight: Tensor | None) -> ModuleType:
    call = Call("rotate_qk", x.device, x.dtype, len(x), x.shape[2], heads=heads, kv_heads=kv_heads)
    return choose(request, call if weight is None else call._replace(norm_dtype=weight.dtype))


def _fake_rotation(qkv: Tensor, cos: Tensor, q_weight: Tensor | None, heads: int) -> tuple[Tensor, ...]:
    tokens, packed, dim = qkv.shape
    kv_heads = (packed - heads) // 2
    parts = (qkv.new_empty(tokens, count, dim) for count in (heads, kv_heads, kv_heads))
    return *parts, cos.new_empty(tokens, 0 if q_weight is None else heads + kv_heads)


@op("rotate_qk", _fake_rotation)
def rotate_op(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    heads: int,
    eps: float,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    backend = _rotator(request, qkv, heads, (qkv.shape[1] - heads) // 2, q_weight)
    return backend.rotate_qk(qkv, cos, sin, q_weight, k_weight, heads, eps)


def _fake_gradients(dq: Tensor, dk: Tensor, q_weight: Tensor | None, k_weight: Tensor | None) -> tuple[Tensor, ...]:
    dweights = (dq.new_empty(0) if weight is None else like(weight) for weight in (q_weight, k_weight))
    return dq.new_empty(dq.shape[0], dq.shape[1] + 2 * dk.shape[1], dq.shape[2]), *dweights


@op("rotate_qk_backward", _fake_gradients)
def rotate_backward_op(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cos: Tensor,
    sin: Tensor,
    qkv: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    inv_rms: Tensor,
    request: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Without QK norm, the weights' gradients are empty."""
    backend = _rotator(request, dq, dq.shape[1], dk.shape[1], q_weight)
    dqkv, *dweights = backend.rotate_qk_backward(dq, dk, dv, cos, sin, qkv, q_weight, k_weight, inv_rms)
    return (dqkv, dq.new_empty(0), dq.new_empty(0)) if q_weight is None else (dqkv, *dweights)


def _save_rotation(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    qkv, cos, sin, q_weight, k_weight, *_, ctx.request = inputs
    ctx.save_for_backward(cos, sin, None if q_weight is None else qkv, q_weight, k_weight, output[3])
    ctx.mark_non_differentiable(output[3])
    ctx.normed = q_weight is not None


def _rotation_backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dqkv, *dweights = rotate_backward_op(dq, dk, dv, *ctx.saved_tensors, ctx.request)
    return dqkv, None, None, *(dweights if ctx.normed else (None, None)), None, None, None


rotate_op.register_autograd(_rotation_backward, _save_rotation)


def varlen_is_fused(q: Tensor, k: Tensor) -> bool:
    """Whether a kernel takes `varlen_attention` for q [B, heads, T, head_dim] and k [B, kv_heads, T, head_dim]."""
    if not has_kernel("varlen_attention", q):
        return False
    return _attender(requested(), q, k, q.shape[0] * q.shape[2]) is not portable


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, ends: Tensor) -> Tensor:
    """Causal attention within segments, for q [T, heads, head_dim]. `ends`, on the host, is where each one ends."""
    return varlen_op(q, k, v, ends, requested())[0]


def _attender(request: str, q: Tensor, k: Tensor, tokens: int) -> ModuleType:
    call = Call("varlen_attention", q.device, q.dtype, tokens, q.shape[-1], heads=q.shape[1], kv_heads=k.shape[1])
    return choose(request, call)


def _fake_varlen(q: Tensor) -> tuple[Tensor, Tensor]:
    return like(q), q.new_empty(2, q.shape[0] * q.shape[1], dtype=compute_dtype(q.dtype))


def _scored(q: Tensor, ends: Tensor) -> int:
    """The multiply-adds of the scores, counted in full as torch counts its own attention's."""
    lengths = torch.diff(ends, prepend=ends.new_zeros(1)).tolist()
    return q.shape[1] * q.shape[2] * sum(length * length for length in lengths)


@op("varlen_attention", _fake_varlen, flops=lambda q, ends: 4 * _scored(q, ends))
def varlen_op(q: Tensor, k: Tensor, v: Tensor, ends: Tensor, request: str) -> tuple[Tensor, Tensor]:
    return _attender(request, q, k, len(q)).varlen_attention(q, k, v, ends)


@varlen_op.gradients("q", "k", "v", results=("out", "statistics"), flops=lambda q, ends: 10 * _scored(q, ends))
def varlen_backward_op(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ends: Tensor, out: Tensor, statistics: Tensor, request: str
) -> tuple[Tensor, Tensor, Tensor]:
    return _attender(request, q, k, len(q)).varlen_attention_backward(grad, q, k, v, ends, out, statistics)
