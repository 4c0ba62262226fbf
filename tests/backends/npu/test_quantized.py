"""Quantised experts: the vendor's operator gets the codes themselves, with the scales that its chip takes."""

import pytest
import torch

import mhc
from mhc import ops, reference
from mhc.backends import npu
from tests.backends.npu import host
from tests.compare import assert_near, forward_backward
from tests.experts import expert_inputs

FP32, BF16, FP16, INT32 = torch.float32, torch.bfloat16, torch.float16, torch.int32
COUNTS = torch.tensor([3, 0, 5, 1], dtype=INT32)
OWNER = torch.arange(4).repeat_interleave(COUNTS)


@pytest.mark.parametrize("stored", ["out-in", "in-out"])
@pytest.mark.parametrize(
    ("chip", "quant", "dtype", "scale_dtype", "roundings"),
    [
        ("a2", "int8", BF16, BF16, 2),
        ("a3", "int8", FP16, FP32, 1),
        ("a2", "int8", FP32, None, 3),
        ("950", "int8", BF16, FP32, 1),
        ("950", "int8", FP32, None, 3),
        ("950", "fp8", BF16, FP32, 1),
        ("950", "fp8", FP32, FP32, 50),
    ],
    ids=str,
)
def test_codes_are_multiplied_and_then_scaled(chip, quant, dtype, scale_dtype, roundings, stored):
    rows = (torch.randn(11, 40) * torch.logspace(-2, 1, 11)[:, None]).to(dtype)  # Two rows are nobody's.
    weight = torch.randn(4, 24, 40).mT if stored == "out-in" else torch.randn(4, 40, 24)
    weight = weight * torch.logspace(-1, 1, 4)[:, None, None]
    with host.simulated(chip) as calls:
        (codes, scales), (weight_codes, weight_scales) = (
            npu.quantize_rows(rows, quant),
            npu.quantize_weight(weight, quant),
        )
        got = npu.quantized_mm(codes, scales, weight_codes, weight_scales, COUNTS, dtype)

    assert [name for name, *_ in calls] == ["npu_dynamic_quant"] * (dtype != FP32) + ["npu_grouped_matmul"]
    _, ([left], [right]), options, _ = calls[-1]
    assert left.dtype == right.dtype == (torch.int8 if quant == "int8" else torch.float8_e4m3fn)
    assert (options["scale"][0].dtype if "scale" in options else None) == scale_dtype

    a, w = codes.double() * scales[:, None], weight_codes.double() * weight_scales[:, None]
    step = 1 / 254 if quant == "int8" else 1 / 16
    assert ((a - rows).abs() <= 1.001 * step * rows.double().abs().amax(1, keepdim=True)).all()
    assert ((w - weight).abs() <= 1.001 * step * weight.abs().amax(1, keepdim=True)).all()
    want = (a[:9, None] @ w[OWNER])[:, 0]
    assert got.dtype == dtype
    assert ((got[:9] - want).abs() <= roundings * torch.finfo(dtype).eps / 2 * want.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_a_row_of_zeros_has_codes_of_zero_and_a_nan_lives_on_in_its_scale(quant):
    rows = torch.tensor([[0.0, 0], [1, torch.nan], [2, -2]], dtype=BF16)
    with host.simulated("950"):
        codes, scales = npu.quantize_rows(rows, quant)
    largest = 127 if quant == "int8" else 448
    assert codes.float().tolist() == [[0, 0], [0, 0], [largest, -largest]]
    assert scales.tolist() == pytest.approx([0, torch.nan, 2 / largest], nan_ok=True)


@pytest.mark.parametrize(("chip", "quant"), [("a2", "int8"), ("950", "int8"), ("950", "fp8")])
def test_the_dispatched_codes_go_straight_into_the_first_matmul(chip, quant):
    inputs = expert_inputs(33, 64, 32, BF16)
    with host.simulated(chip) as calls, mhc.use_backend("npu"):
        got = forward_backward(lambda *a: ops.routed_swiglu(*a, quant=quant, expert_quant=quant), *inputs)
    (routing, _, _, (codes, *_)), (matmul, ([left], _), options, _) = calls[:2]
    assert (routing.startswith("npu_moe_init_routing"), matmul) == (True, "npu_grouped_matmul")
    assert left.data_ptr() == codes.data_ptr()
    assert options["per_token_scale"][0].shape == (66,)

    operands = [(kw["group_type"], args[0][0].itemsize) for name, args, kw, _ in calls if name == "npu_grouped_matmul"]
    assert sorted(operands) == 4 * [(0, 1)] + 2 * [(2, 2)]  # Only the weights' gradients are in bf16.
    wide = (x.double() if x.is_floating_point() else x for x in inputs)
    want = forward_backward(lambda *a: reference.experts(*a, quant, None, quant), *wide)
    assert_near(got, want, 0.03 if quant == "int8" else 0.08)  # bf16 tips some codes over.
