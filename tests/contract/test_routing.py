import math

import numpy as np
import pytest
import torch

from mhc import ops
from tests import reference
from tests.compare import assert_near, forward_backward
from tests.dispatching import MODES, check_dispatch, quantiser

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
BINS = {
    "all": {},
    "range": {"expert_range": (2, 5)},
    "capacity": {"capacity": 3},
    "both": {"expert_range": (1, 6), "capacity": 4},
}


def choices(tokens, experts, k):
    return torch.rand(tokens, experts).topk(k).indices.int()


@pytest.mark.parametrize("mode", MODES)
def test_dispatch_of_few_wide_tokens(backend, mode):
    check_dispatch(backend, torch.randn(4, 1024), choices(4, 32, 8), 32, **quantiser(mode, 1024, 32))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("bins", "dtype"), [("all", BF16), ("range", FP16), ("capacity", BF16), ("both", FP32)], ids=str
)
def test_dispatch_into_bins(backend, mode, bins, dtype):
    start, end = BINS[bins].get("expert_range", (0, 7))
    x = torch.randn(11, 74).to(dtype)[:, ::2]
    check_dispatch(backend, x, choices(11, 7, 3), 7, **BINS[bins], **quantiser(mode, 37, end - start))


@pytest.mark.parametrize("quant", ["none", "int8"])
@pytest.mark.parametrize("bins", ["all", "capacity"])
def test_dispatch_passes_over_slots_without_an_expert(backend, quant, bins):
    expert_idx = choices(9, 7, 2).long()
    expert_idx[2], expert_idx[5, 0] = -1, -1
    check_dispatch(backend, torch.randn(9, 32).bfloat16(), expert_idx, 7, quant=quant, **BINS[bins])


@pytest.mark.parametrize("quant", ["none", "int8"])
@pytest.mark.parametrize("bins", ["all", "capacity"])
def test_dispatch_of_no_tokens(backend, quant, bins):
    check_dispatch(backend, torch.randn(0, 32), choices(0, 7, 2), 7, quant=quant, **BINS[bins])


def test_dispatch_keeps_more_than_1024_rows(backend):
    got = check_dispatch(backend, torch.randn(130, 16).half(), choices(130, 9, 8), 9, quant="int8")
    assert got.counts.sum() == 1040


def test_ties_round_to_even(backend):
    if backend.name == "npu":
        pytest.skip("the vendor's kernel rounds ties away from zero; tests/backends/npu covers that")
    x = torch.tensor([[127.0, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 3.5]])
    got = check_dispatch(backend, x, choices(1, 1, 1), 1, quant="int8")
    assert got.rows.tolist() == [[127, 0, 2, 2, 0, -2, -2, 4]]


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_zero_and_tiny_rows(backend, quant):
    x = torch.stack([torch.zeros(16), torch.linspace(-2e-6, 2e-6, 16)]).half()
    got = check_dispatch(backend, x, choices(2, 1, 1), 1, quant=quant)
    assert got.scales[0] == 0
    assert got.scales[1] > 0


@pytest.mark.parametrize("quant", ["none", "int8", "fp8"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_dequantised_rows_have_a_straight_through_gradient(backend, quant, dtype):
    x, expert_idx = torch.randn(9, 40).to(dtype), choices(9, 5, 2)
    x[3] = 0
    token = torch.from_numpy(reference.dispatch(x.float().numpy(), expert_idx.numpy(), 5)[3]) // 2
    backend.matches(
        ["dispatch", "combine"],
        lambda x, ids: ops.dispatch(x, ids, 5, quant=quant, dequantize=True).rows,
        lambda x, ids: reference.rounded(x, quant)[token],
        x,
        expert_idx,
    )


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_a_nan_stays_in_its_row(backend, quant):
    x = torch.randn(3, 40, device=backend.device)
    x[1, 17] = math.nan
    with backend.running("dispatch"):
        rows = ops.dispatch(x, choices(3, 1, 1).to(backend.device), 1, quant=quant, dequantize=True).rows
    assert rows.isnan().any(-1).tolist() == [False, True, False]


def combine_formula(rows, dest, weights):
    dest = dest.view(weights.shape)
    return (rows.reshape(-1, rows.shape[-1])[dest] * (weights * (dest >= 0))[..., None]).sum(1)


@pytest.mark.parametrize(
    ("dim", "k", "dtype", "bins"),
    [
        (37, 3, FP32, "all"),
        (300, 1, FP32, "range"),
        (64, 2, BF16, "all"),
        (64, 3, FP16, "capacity"),
        (1, 7, BF16, "both"),
    ],
    ids=str,
)
def test_combine(backend, dim, k, dtype, bins):
    rows, _, dest, _, counts = reference.dispatch(np.zeros((11, dim)), choices(11, 7, k).numpy(), 7, **BINS[bins])
    rows = torch.randn(rows.shape).to(dtype)
    rows = rows.view(len(counts), -1, dim) if "capacity" in BINS[bins] else rows
    inputs = rows, torch.from_numpy(dest).int(), torch.rand(11, k)
    assert backend.matches(["combine"], ops.combine, combine_formula, *inputs)[0].dtype == dtype


def test_combine_never_reads_an_unused_row(backend):
    rows = torch.tensor([[math.nan] * 32, [2.0] * 32, [math.nan] * 32, [math.nan] * 32])
    inputs = rows, torch.tensor([-1, 1, -1, -1], dtype=torch.int32), torch.full((2, 2), 0.5)
    with backend.running("combine"):
        out, drows, dweights = forward_backward(ops.combine, *(x.to(backend.device) for x in inputs))
    assert_near(out, torch.tensor([[1.0] * 32, [0.0] * 32]))
    assert drows[[0, 2, 3]].eq(0).all()
    assert dweights.ne(0).tolist() == [[False, True], [False, False]]
