"""Low-rank adapters on the routed experts, against float64 experts with the weights `W + sBA`."""

import math
from functools import partial

import pytest
import torch

from mhc import reference
from tests.compare import assert_near, forward_backward
from tests.experts import adapter_inputs, expert_inputs, merged_experts, with_adapters

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def inputs_for(dim, hidden, rank, dtype=FP32):
    inputs = expert_inputs(13, dim, hidden, dtype)
    inputs[1][3, 1] = -1
    return inputs + adapter_inputs(dim, hidden, rank)


@pytest.mark.parametrize(
    ("dim", "hidden", "rank", "dtype"), [(67, 11, 3, FP32), (64, 32, 16, BF16), (64, 32, 16, FP16)], ids=str
)
def test_every_gradient(backend, dim, hidden, rank, dtype):
    functions = (partial(f, quant="int8" if dtype == FP32 else "none") for f in (with_adapters, merged_experts))
    got = backend.matches(["grouped_mm"], *functions, *inputs_for(dim, hidden, rank, dtype))
    assert all(grad[-1].eq(0).all() for grad in got[-6:])


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_on_frozen_bf16_experts(backend, autocast):
    x, ids, weights, *matrices = (tensor.to(backend.device) for tensor in inputs_for(64, 32, 16))
    frozen = [matrix.bfloat16() for matrix in matrices[:2]]

    def ours(x, weights, *adapters):
        with torch.autocast(x.device.type, BF16, enabled=autocast):
            return with_adapters(x, ids, weights, *frozen, *adapters)

    def formula(x, weights, *adapters):
        return merged_experts(x, ids.cpu(), weights, *(matrix.cpu().double() for matrix in frozen), *adapters)

    inputs = x, weights, *matrices[2:]
    with backend.running("grouped_mm"):
        got = forward_backward(ours, *inputs)
    assert [result.dtype for result in got] == [BF16 if autocast else FP32, *[FP32] * 6]
    assert_near(got, forward_backward(formula, *(x.cpu().double() for x in inputs)), 3e-2 if autocast else 1e-4)


@pytest.mark.parametrize(("quant", "expert_quant"), [("none", "int8"), ("int8", "fp8")])
def test_only_the_experts_own_matmuls_are_quantised(backend, quant, expert_quant):
    def formula(x, ids, weights, gate_up, down, a1, b1, a2, b2):
        x, out = reference.rounded(x, quant), torch.zeros_like(x)
        for e in range(len(down)):
            token, choice = torch.where(ids == e)
            pre = reference.linear(x[token], gate_up[e], expert_quant) + 2 * x[token] @ (b1[e] @ a1[e]).T
            hidden = reference.swiglu(pre) * weights[token, choice, None]
            rows = reference.linear(hidden, down[e], expert_quant) + 0.5 * hidden @ (b2[e] @ a2[e]).T
            out = out.index_add(0, token, rows)
        return out

    inputs = inputs_for(64, 32, 16)
    with backend.running("quantized_mm"):
        ours = partial(with_adapters, quant=quant, expert_quant=expert_quant)
        got = forward_backward(ours, *(x.to(backend.device) for x in inputs))
    assert_near(got, forward_backward(formula, *(x.double() if x.is_floating_point() else x for x in inputs)), 3e-3)


def test_a_nan_stays_in_its_token(backend):
    inputs = [x.to(backend.device) for x in inputs_for(64, 32, 16)]
    inputs[0][4, 9] = math.nan
    with backend.running("grouped_mm"):
        out = with_adapters(*inputs)
    assert out.isnan().any(-1).tolist() == [token == 4 for token in range(13)]
