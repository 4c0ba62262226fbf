"""Quantised experts, and sorting for a known number of slots, against mhc.reference."""

import functools

import pytest
import torch

from mhc import ops, reference
from mhc.backends.portable.routing import quantize
from mhc.ops.library import placeholder
from mhc.ops.moe.routed import Received
from tests.compare import assert_near, forward_backward, relative_error
from tests.experts import expert_inputs

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
QUANTS = ["int8", "fp8"]


def agrees(backend, names, function, formula, inputs, tolerance):
    with backend.running(*names):
        got = forward_backward(function, *(x.to(backend.device) for x in inputs))
    assert_near(
        got, forward_backward(formula, *(x.double() if x.is_floating_point() else x for x in inputs)), tolerance
    )
    return got


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("stored", ["out-in", "in-out"])
@pytest.mark.parametrize(
    ("dim", "out", "dtype"), [(13, 7, FP32), (64, 96, FP32), (64, 32, BF16), (32, 64, FP16)], ids=str
)
def test_grouped_linear(backend, dim, out, dtype, stored, quant):
    counts = torch.tensor([3, 0, 14, 1])
    weight = torch.randn(4, out, dim) if stored == "out-in" else torch.randn(4, dim, out).mT

    def formula(rows, weight, _):
        parts = [reference.linear(*pair, quant) for pair in zip(rows[:18].split(counts.tolist()), weight, strict=True)]
        return torch.cat([*parts, rows.new_zeros(2, out)])  # Two rows are left over.

    inputs = torch.randn(20, dim).to(dtype), weight.to(dtype), counts
    tolerance = {FP32: 2e-3, BF16: 1e-2, FP16: 4e-3}[dtype]  # The upstream gradient has ties, which may go either way.
    agrees(backend, ["quantized_mm"], functools.partial(ops.grouped_linear, quant=quant), formula, inputs, tolerance)


@pytest.mark.parametrize(
    ("quant", "expert_quant"), [("none", "int8"), ("int8", "int8"), ("fp8", "int8"), ("fp8", "fp8"), ("none", "fp8")]
)
@pytest.mark.parametrize(("dim", "hidden", "dtype"), [(37, 11, FP32), (64, 32, BF16)], ids=str)
def test_routed_experts(backend, dim, hidden, dtype, quant, expert_quant):
    inputs = expert_inputs(13, dim, hidden, dtype)
    inputs[1][3, 1] = -1
    ours, formula = (
        functools.partial(f, quant=quant, expert_quant=expert_quant) for f in (ops.routed_swiglu, reference.experts)
    )
    tolerance = 2e-3 if dtype == FP32 else 3e-2 if expert_quant == "int8" else 6e-2
    out, *_, dgate_up, ddown = agrees(backend, ["dispatch", "quantized_mm"], ours, formula, inputs, tolerance)
    assert dgate_up[-1].eq(0).all()
    assert ddown[-1].eq(0).all()
    if dtype == FP32:
        assert relative_error(out, reference.experts(*inputs, quant)) > 2 * tolerance


@pytest.mark.parametrize(("quant", "expert_quant"), [("none", "none"), ("int8", "none"), ("int8", "int8")])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_tokens_received_from_other_ranks(backend, dtype, quant, expert_quant):
    inputs = expert_inputs(13, 64, 32, dtype)
    inputs[1][::2, 0] = inputs[1][4, 1] = -1
    encoded = [part.to(backend.device) for part in quantize(inputs[0], quant)] if quant != "none" else []
    settings = {"quant": quant, "expert_quant": expert_quant}

    def ours(x, *rest):
        x = x - x.detach() + placeholder(x) if encoded else x  # Only the codes hold the values.
        return ops.routed_swiglu(x, *rest, **settings, received=Received(18, *encoded))

    formula = functools.partial(reference.experts, **settings)
    agrees(backend, ["combine"], ours, formula, inputs, 2e-3 if dtype == FP32 else 3e-2)
