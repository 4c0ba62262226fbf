"""RMSNorm and the CPU's attention, for the devices on which torch runs them as chains of small ops."""

from types import ModuleType

import torch
from torch import Tensor

from mhc.backends import choose, portable, requested
from mhc.backends.choice import BY_DEVICE, offers
from mhc.backends.interface import Call, compute_dtype
from mhc.ops.library import by_token, like, op

LONGEST_FUSED = 1024  # tokens. A head's keys and values must stay in cache; past that, torch's attention tiles better.


def has_kernel(name: str, x: Tensor) -> bool:
    """Whether the back end for x has a kernel for this op. Compiled code takes torch's ops, which it can fuse."""
    if torch.compiler.is_compiling() or x.dtype == torch.float64 or not x.numel():
        return False
    request = requested()
    has_back_end = x.device.type in BY_DEVICE if request == "auto" else request != "portable"
    return has_back_end and offers(request, x.device, name)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [..., dim] and weight [dim], in one dtype."""
    return norm_op(by_token(x, 1), weight, eps, requested())[0].view(x.shape)


def _normer(request: str, x: Tensor) -> ModuleType:
    return choose(request, Call("rms_norm", x.device, x.dtype, *x.shape))


@op("rms_norm", lambda x: (like(x), x.new_empty(x.shape[0], dtype=compute_dtype(x.dtype))))
def norm_op(x: Tensor, weight: Tensor, eps: float, request: str) -> tuple[Tensor, Tensor]:
    return _normer(request, x).rms_norm(x, weight, eps)


@norm_op.gradients("x", "weight", results=("out", "inv_rms"))
def norm_backward_op(grad: Tensor, x: Tensor, weight: Tensor, inv_rms: Tensor, request: str) -> tuple[Tensor, Tensor]:
    return _normer(request, x).rms_norm_backward(grad, x, weight, inv_rms)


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


def _fake_attention(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    batch, length, _, dim = qkv.shape
    return qkv.new_empty(batch, length, heads, dim), qkv.new_empty(batch, heads, length)


@op("attention", _fake_attention, flops=lambda qkv, cos, heads: 4 * len(qkv) * heads * len(cos) * cos.numel())
def attention_op(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, request: str) -> tuple[Tensor, Tensor]:
    return _attender(request, qkv).attention(qkv, cos, sin, heads)


@attention_op.gradients("qkv", results=("out", "log_sums"), flops=lambda grad, cos: 10 * grad.numel() * len(cos))
def attention_backward_op(
    grad: Tensor, qkv: Tensor, cos: Tensor, sin: Tensor, out: Tensor, log_sums: Tensor, request: str
) -> Tensor:
    return _attender(request, qkv).attention_backward(grad, qkv, cos, sin, out, log_sums)
