"""RMSNorm, and QK norm with the rotation. Shapes are those of `portable.dense` and `portable.rotary`."""

import torch
from torch import Tensor

from mhc.backends import portable
from mhc.backends.npu.vendor import operator, unless_empty

MOST_ROTATED_ROWS = 999  # sequences of one batch


@unless_empty
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, inv_rms = operator("npu_rms_norm")(x, _gamma(weight, x), eps)
    return out, inv_rms.squeeze(-1)


@unless_empty
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, inv_rms: Tensor) -> tuple[Tensor, Tensor]:
    dx, dweight = operator("npu_rms_norm_backward")(grad, x, _gamma(weight, x), inv_rms[..., None])
    return dx, dweight.to(weight.dtype)


def _gamma(weight: Tensor, x: Tensor) -> Tensor:
    return weight if weight.dtype == x.dtype else weight.float()


@unless_empty
def rotate_qk(
    qkv: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, heads: int, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kv_heads = (qkv.shape[1] - heads) // 2
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    inv_rms, tables = cos.new_empty(len(qkv), 0), _tables(cos, sin, qkv)
    if q_weight is not None and k_weight is not None:
        (q, of_q), (k, of_k) = rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps)
        inv_rms = torch.cat([of_q, of_k], 1)
    return _turn(q, *tables), _turn(k, *tables), v.clone(memory_format=torch.contiguous_format), inv_rms


def rotate_qk_backward(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cos: Tensor,
    sin: Tensor,
    qkv: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    inv_rms: Tensor,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A rotation's gradient is the rotation back, so the vendor's own, which wants the input, is not needed."""
    if not dq.numel():  # `unless_empty` would also count inv_rms, which is empty without QK norm.
        return portable.rotate_qk_backward(dq, dk, dv, cos, sin, qkv, q_weight, k_weight, inv_rms)
    tables, heads = _tables(cos, -sin, dq), [dq.shape[1], dk.shape[1]]
    dq, dk, dq_weight, dk_weight = _turn(dq, *tables), _turn(dk, *tables), None, None
    if qkv is not None and q_weight is not None and k_weight is not None:
        (q, k, _), (of_q, of_k) = qkv.split([*heads, dv.shape[1]], 1), inv_rms.split(heads, 1)
        dq, dq_weight = rms_norm_backward(dq, q, q_weight, of_q)
        dk, dk_weight = rms_norm_backward(dk, k, k_weight, of_k)
    return torch.cat([dq, dk, dv], 1), dq_weight, dk_weight


def _tables(cos: Tensor, sin: Tensor, x: Tensor) -> list[Tensor]:
    """[1, L, 1, head_dim] in x's dtype. Our sines carry the rotation's minus sign, which the operator adds itself."""
    first, second = sin.chunk(2, -1)
    tables = [table.to(x.dtype) for table in (cos, torch.cat([-first, second], -1))]
    if (rows := len(x) // len(cos)) > MOST_ROTATED_ROWS:
        tables = [table.repeat(rows, 1) for table in tables]  # They then count as one.
    return [table[None, :, None] for table in tables]


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return operator("npu_rotary_mul")(x.unflatten(0, (-1, cos.shape[1])), cos, sin).flatten(0, 1)
