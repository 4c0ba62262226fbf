"""The grouped matmuls, against a float64 matmul for each expert."""

import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional as F

import mhc
from mhc import reference
from mhc.backends import triton as backend
from tests.compare import assert_near, forward_backward
from tests.experts import expert_inputs

FP32, BF16, FP16, FP8 = torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn
TOLERANCE = {FP32: 1e-6, BF16: 3e-3, FP16: 4e-4}  # the result's own rounding


@pytest.fixture
def pretend(device, monkeypatch):
    """In the interpreter, take the branches of an NVIDIA GPU of this capability. A real GPU takes its own."""

    def pretend(*capability):
        if device == "cpu":
            monkeypatch.setattr("mhc.backends.triton.matmul.capability", lambda device: capability)

    return pretend


def run(function, device, *arguments):
    return function(*(a.to(device) if torch.is_tensor(a) else a for a in arguments)).cpu()


def by_expert(rows, matrices, sizes):
    groups = rows.double()[: sum(sizes)].split(sizes)
    return torch.cat([group @ matrix.double() for group, matrix in zip(groups, matrices, strict=True)])


def check(device, dtype, sizes, count, depth, width, counts=None):
    rows, grad = torch.randn(count, depth).to(dtype), torch.randn(count, width).to(dtype)
    rows[sum(sizes) :] = grad[sum(sizes) :] = math.nan  # Rows of no expert must reach nothing.
    matrices, counts = torch.randn(len(sizes), depth, width).to(dtype), torch.tensor(counts or sizes).int()
    for layout in (matrices, matrices.mT.contiguous().mT):
        out = run(backend.grouped_mm, device, rows, layout, counts)
        assert_near(out[: sum(sizes)], by_expert(rows, matrices, sizes), TOLERANCE[dtype])
    pairs = zip(*(t.double()[: sum(sizes)].split(sizes) for t in (grad, rows)), strict=True)
    dweight = run(backend.grouped_mm_weight, device, grad, rows, counts)
    assert_near(dweight, torch.stack([left.T @ right for left, right in pairs]), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "sizes", "count", "depth", "width"),
    [
        (FP32, [0, 65, 64, 1, 0], 133, 33, 65),  # Two tiles along every axis, empty groups, and rows left over.
        (BF16, [3, 70], 73, 80, 144),
        (FP16, [1, 1, 1], 3, 1, 1),
        (FP32, [0] * 127 + [2, 3, 0, 1], 6, 2, 3),  # More counts than a program reads at once.
    ],
    ids=["fp32", "bf16", "fp16", "many"],
)
def test_across_tiles(device, dtype, sizes, count, depth, width):
    check(device, dtype, sizes, count, depth, width)


def test_counts_that_nothing_has_checked(device):
    check(device, FP32, [2, 0, 5, 0, 0], 7, 3, 3, counts=[2, -4, 2**31 - 1, 2**31 - 1, 1])


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "by_torch"),
    [((9, 0), BF16, 8, True), ((9, 0), BF16, 7, False), ((9, 0), FP16, 8, False), ((8, 0), BF16, 8, False)],
    ids=str,
)
def test_torch_is_used_only_where_it_does_not_sync(device, pretend, monkeypatch, capability, dtype, width, by_torch):
    pretend(*capability)
    calls, grouped_mm = [], torch.nn.functional.grouped_mm

    def careless(a, b, offs):
        """Like the real one on a GPU, it leaves an empty group's matrix unwritten."""
        calls.append(out := grouped_mm(a, b, offs=offs))
        if out.ndim == 3:
            out[1] = math.nan
        return out

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", careless)
    check(device, dtype, [8, 0, 8], 16, 16, width)
    assert device != "cpu" or len(calls) == 3 * by_torch


@pytest.mark.parametrize("expert_quant", ["none", "int8"])
def test_the_experts_on_torchs_matmul(device, pretend, expert_quant):
    """One running sum of the counts serves all of a pass's matmuls. The last expert, and one slot, have no rows."""
    pretend(9, 0)
    inputs = expert_inputs(13, 32, 16, BF16)
    inputs[1][3, 1] = -1
    ours, formula = (partial(f, expert_quant=expert_quant) for f in (mhc.ops.routed_swiglu, reference.experts))
    with mhc.use_backend("triton"), patch.object(F, "grouped_mm", wraps=F.grouped_mm) as calls:
        got = forward_backward(ours, *(x.to(device) for x in inputs))
    assert_near(got, forward_backward(formula, *(x.double() if x.is_floating_point() else x for x in inputs)), 3e-2)
    assert device != "cpu" or calls.call_count == (6 if expert_quant == "none" else 2)


def test_fp32_follows_torchs_tf32_setting(device, monkeypatch):
    from mhc.backends.triton import matmul

    asked, rows = [], torch.ones(2, 2, device=device)
    monkeypatch.setattr(matmul, "launch", lambda *args, PRECISION, **settings: asked.append(PRECISION))
    before = torch.backends.cuda.matmul.fp32_precision
    try:
        for setting in ("ieee", "tf32"):
            torch.backends.cuda.matmul.fp32_precision = setting
            backend.grouped_mm(rows, rows[None], torch.tensor([2], device=device).int())
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert asked == ["ieee", "ieee" if torch.version.hip else "tf32"]


def test_int8_sums_are_exact(device):
    """These pass 2**24, where a sum in fp32 would round at every step."""
    sizes, ones = [2, 0, 1], torch.ones(3, 5)
    codes, weight = (
        torch.randint(120, 128, (3, 1500), dtype=torch.int8),
        torch.randint(120, 128, (3, 5, 1500)).char().mT,
    )
    out = run(backend.quantized_mm, device, codes, ones[:, 0].clone(), weight, ones, torch.tensor(sizes).int(), FP32)
    assert torch.equal(out, by_expert(codes, weight, sizes).float())


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["decoded", "native"])
def test_every_fp8_value(device, pretend, capability):
    pretend(*capability)
    bits = torch.arange(256)
    codes = bits[bits % 128 != 127].to(torch.uint8).view(FP8)[:, None]  # No code is NaN.
    scales, counts = torch.ones(254), torch.tensor([254]).int()
    out = run(backend.quantized_mm, device, codes, scales, codes.T[None], scales[None], counts, FP32)
    assert torch.equal(out, codes.float() @ codes.float().T)


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
def test_scales_follow_the_row_and_the_experts_column(device, code):
    sizes, scales, columns = [66, 0, 3], torch.rand(70), torch.rand(3, 144)
    codes, weight = (20 * torch.randn(70, 144)).to(code), (20 * torch.randn(3, 144, 144)).to(code).mT
    out = run(backend.quantized_mm, device, codes, scales, weight, columns, torch.tensor(sizes).int(), BF16)
    want = by_expert(codes.float() * scales[:, None], weight.float() * columns[:, None], sizes)
    assert out.dtype == BF16
    assert_near(out[:69], want, TOLERANCE[BF16])
