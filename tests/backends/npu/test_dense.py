"""RMSNorm, the rotation, attention and AdamW on the vendor's operators, against their formulas in float64."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from mhc.backends import npu
from mhc.backends.npu import adamw, attention
from tests.backends.npu import host, mock_dense
from tests.compare import TOLERANCE, assert_near

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def with_gradients(formula, inputs, grads):
    """The formula's results and its inputs' gradients, in float64."""
    inputs = [x.double().requires_grad_() for x in inputs]
    results = formula(*inputs)
    return [*results, *torch.autograd.grad(results, inputs, [grad.double() for grad in grads])]


def normed(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(FP32, FP32), (BF16, BF16), (FP16, FP32), (FP32, BF16)], ids=str)
def test_rms_norm(dtype, weight_dtype):
    (x, grad), weight = torch.randn(2, 7, 24).to(dtype), torch.randn(24).to(weight_dtype)
    with host.simulated("a2") as calls:
        out, inv_rms = npu.rms_norm(x, weight, 0.1)
        got = [out, *npu.rms_norm_backward(grad, x, weight, inv_rms)]
    assert [name for name, *_ in calls] == ["npu_rms_norm", "npu_rms_norm_backward"]
    assert [part.dtype for part in got] == [dtype, dtype, weight_dtype]
    want = with_gradients(lambda *inputs: [normed(*inputs)], [x, weight], [grad])
    assert_near(got, want, max(TOLERANCE[dtype], TOLERANCE[weight_dtype]))


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize(("rows", "length", "dtype"), [(3, 5, FP32), (1, 7, BF16), (1000, 2, FP16)], ids=str)
def test_rotation(rows, length, dtype, qk_norm):
    """The formula multiplies complex numbers. 1,000 rows are more than the operator takes."""
    qkv, grad = torch.randn(2, rows * length, 8, 6).to(dtype)
    angles, weights, grads = torch.randn(length, 3), list(torch.randn(2, 6)) * qk_norm, grad.split([4, 2, 2], 1)
    tables = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)

    def formula(qkv, *weights):
        *parts, v = qkv.split([4, 2, 2], 1)
        parts = map(normed, parts, weights) if weights else parts
        turned = (torch.complex(*x.chunk(2, -1)) * (1j * angles.repeat(rows, 1)[:, None]).exp() for x in parts)
        return [*(torch.cat([x.real, x.imag], -1) for x in turned), v]

    with host.simulated("a2") as calls:
        *got, inv_rms = npu.rotate_qk(qkv, *tables, *weights or [None, None], 4, 0.1)
        saved = (qkv, *weights) if qk_norm else (None, None, None)
        got += npu.rotate_qk_backward(*grads, *tables, *saved, inv_rms)[: 1 + len(weights)]
    assert [name for name, *_ in calls].count("npu_rotary_mul") == 4
    assert all(part.is_contiguous() for part in got)
    assert_near(got, with_gradients(formula, [qkv, *weights], grads), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("lengths", "kv_heads", "dtype", "pieces"),
    [([9], 4, FP32, 1), ([5, 1, 12], 2, BF16, 1), ([3, 1, 2, 6, 1, 4, 2], 1, FP32, 3)],
    ids=str,
)
def test_attention_within_segments(lengths, kv_heads, dtype, pieces, monkeypatch):
    assert attention.MOST_SEGMENTS == mock_dense.MOST_SEGMENTS
    for module in (attention, mock_dense):
        monkeypatch.setattr(module, "MOST_SEGMENTS", 3)
    ends = torch.tensor(list(itertools.accumulate(lengths)), dtype=torch.int32)
    q, grad, k, v = (torch.randn(sum(lengths), heads, 8).to(dtype) for heads in (4, 4, kv_heads, kv_heads))
    seen = torch.block_diag(*(torch.ones(length, length) for length in lengths)).tril().bool()

    def formula(*parts):
        by_head = (part.transpose(0, 1) for part in parts)
        return [F.scaled_dot_product_attention(*by_head, seen, enable_gqa=True).transpose(0, 1)]

    with host.simulated("a2") as calls:
        out, statistics = npu.varlen_attention(q, k, v, ends)
        got = [out, *npu.varlen_attention_backward(grad, q, k, v, ends, out, statistics)]
    assert_near(got, with_gradients(formula, [q, k, v], [grad]), TOLERANCE[dtype])
    assert [name for name, *_ in calls] == pieces * ["npu_fusion_attention"] + pieces * ["npu_fusion_attention_grad"]
    assert (calls[0][1][1].data_ptr(), calls[0][1][2].data_ptr()) == (k.data_ptr(), v.data_ptr())
    masks = [keywords["atten_mask"] if keywords else args[7] for _, args, keywords, _ in calls]
    assert len({mask.data_ptr() for mask in masks}) == 1


def ignoring_decay(*args, real=torch._fused_adamw_, **settings):
    real(*args, **settings | {"weight_decay": 0.0})


def missing(*args, **settings):
    raise RuntimeError("aclnnApplyAdamWV2 is not in libopapi.so")


@pytest.mark.parametrize(("kernel", "why"), [(ignoring_decay, "differs"), (missing, "libopapi")])
def test_a_wrong_fused_adamw_is_caught_before_it_is_used(monkeypatch, kernel, why):
    cpu, state = torch.device("cpu"), torch.get_rng_state()
    with host.simulated("a2"):
        assert adamw.fused_adamw_works(cpu)
    monkeypatch.setattr(torch, "_fused_adamw_", kernel)
    with host.simulated("a2"), pytest.warns(RuntimeWarning, match=why) as caught:
        assert not any(adamw.fused_adamw_works(cpu) for _ in range(2))
    assert len(caught) == 1
    assert torch.equal(torch.get_rng_state(), state)
