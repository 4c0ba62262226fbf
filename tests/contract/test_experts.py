import functools
import math

import pytest
import torch

from mhc import ops
from tests import reference
from tests.compare import forward_backward
from tests.experts import expert_inputs

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
EXPERT_OPS = ["dispatch", "grouped_mm", "swiglu", "combine"]


@pytest.mark.parametrize("limit", [None, 1.25])
@pytest.mark.parametrize(("hidden", "dtype"), [(301, FP32), (1, FP32), (64, BF16), (40, FP16)], ids=str)
def test_swiglu(backend, hidden, dtype, limit):
    functions = (functools.partial(f, limit=limit) for f in (ops.swiglu, reference.swiglu))
    backend.matches(["swiglu"], *functions, (2 * torch.randn(2, 5, 2 * hidden)).to(dtype))


def test_swiglu_of_extreme_gates(backend):
    gate = torch.tensor([-1e4, -100, -88, -20, 0, 20, 89, 1e4])
    backend.matches(["swiglu"], ops.swiglu, reference.swiglu, torch.stack([gate, 1 / (1 + gate.abs())]).view(1, -1))


@pytest.mark.parametrize("stored", ["out-in", "in-out"])
@pytest.mark.parametrize(
    ("dim", "out", "dtype"), [(13, 7, FP32), (32, 48, FP32), (32, 48, BF16), (32, 16, FP16)], ids=str
)
def test_grouped_linear(backend, dim, out, dtype, stored):
    counts = torch.tensor([3, 0, 9, 1])
    owner = torch.cat([torch.arange(4).repeat_interleave(counts), torch.tensor([-1, -1])])  # Two rows are left over.
    weight = torch.randn(4, out, dim) if stored == "out-in" else torch.randn(4, dim, out).mT

    def formula(rows, weight, _):
        return (weight[owner] @ rows[..., None])[..., 0] * (owner[:, None] >= 0)

    backend.matches(
        ["grouped_mm"], ops.grouped_linear, formula, torch.randn(15, dim).to(dtype), weight.to(dtype), counts
    )


@pytest.mark.parametrize("quant", ["none", "int8", "fp8"])
@pytest.mark.parametrize(("dim", "hidden", "dtype"), [(37, 11, FP32), (32, 16, FP32), (64, 32, BF16)], ids=str)
def test_routed_experts(backend, dim, hidden, dtype, quant):
    functions = (functools.partial(f, quant=quant) for f in (ops.routed_swiglu, reference.experts))
    *_, dgate_up, ddown = backend.matches(EXPERT_OPS, *functions, *expert_inputs(13, dim, hidden, dtype))
    assert dgate_up[-1].eq(0).all()
    assert ddown[-1].eq(0).all()


@pytest.mark.parametrize(("dtype", "limit"), [(FP32, 0.8), (FP16, None)], ids=str)
def test_routed_experts_pass_over_empty_slots(backend, dtype, limit):
    inputs = expert_inputs(9, 32, 16, dtype)
    inputs[1][2], inputs[1][5, 1] = -1, -1
    functions = (functools.partial(f, limit=limit) for f in (ops.routed_swiglu, reference.experts))
    backend.matches(EXPERT_OPS, *functions, *inputs)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_routed_experts_without_tokens(backend, dtype):
    with backend.running(*EXPERT_OPS):
        out, *grads = forward_backward(
            ops.routed_swiglu, *(x.to(backend.device) for x in expert_inputs(0, 32, 16, dtype))
        )
    assert out.shape == (0, 32)
    assert all(grad.eq(0).all() for grad in grads)


@pytest.mark.parametrize("quant", ["none", "int8"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_a_nan_stays_in_its_token(backend, quant, dtype):
    inputs = [x.to(backend.device) for x in expert_inputs(7, 32, 16, dtype)]
    inputs[0][4, 9] = math.nan
    with backend.running(*EXPERT_OPS):
        out = ops.routed_swiglu(*inputs, quant=quant, limit=5.0 if dtype == FP32 else None)
    assert out.isnan().any(-1).tolist() == [token == 4 for token in range(7)]
