"""Splitting attention's projection into q, k and v, with QK norm and rotary positions on the way.

Shapes: qkv [T, heads + 2*kv_heads, head_dim]; q [T, heads, head_dim]; k, v [T, kv_heads, head_dim].
cos, sin [L, head_dim] are in fp32, as `rotations` gives them; L divides T, and token t takes row t % L.
q_weight and k_weight [head_dim] are both None without QK norm, and may be wider than qkv.
"""

import torch
from torch import Tensor

from mhc.backends.portable.dense import rms_norm, rms_norm_backward, rotate


def rotate_qk(
    qkv: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, heads: int, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q, k and v in qkv's dtype, and for backward inv_rms [T, heads + kv_heads], or [T, 0] without QK norm."""
    kv_heads = (qkv.shape[1] - heads) // 2
    *parts, v = qkv.split([heads, kv_heads, kv_heads], 1)
    turned, inv_rms = [], [cos.new_empty(len(qkv), 0)]
    for part, weight in zip(parts, (q_weight, k_weight), strict=True):
        wide = part.to(cos.dtype)
        if weight is not None:
            normed, inverse = rms_norm(wide.flatten(0, 1), weight, eps)
            wide = normed.view(part.shape)
            inv_rms.append(inverse.view(part.shape[:2]))
        turned.append(_turn(wide, cos, sin).to(qkv.dtype))
    return turned[0], turned[1], v.clone(memory_format=torch.contiguous_format), torch.cat(inv_rms, 1)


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
    """The gradients of qkv and of the two weights. Without QK norm, qkv is not kept, and is None too."""
    grads, dweights, start = [], [], 0
    for grad, weight in ((dq, q_weight), (dk, k_weight)):
        wide, dweight, own = _turn(grad.to(cos.dtype), cos, -sin), None, slice(start, start + grad.shape[1])
        if qkv is not None and weight is not None:
            x = qkv[:, own].flatten(0, 1).to(cos.dtype)
            wide, dweight = rms_norm_backward(wide.flatten(0, 1), x, weight, inv_rms[:, own].flatten())
        grads.append(wide.reshape(grad.shape).to(grad.dtype))
        dweights.append(dweight)
        start = own.stop
    return torch.cat([*grads, dv], 1), dweights[0], dweights[1]


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rows = x.unflatten(0, (len(x) // max(len(cos), 1), len(cos)))
    return rotate(rows, cos[:, None], sin[:, None]).flatten(0, 1)
