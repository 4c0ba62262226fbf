"""The CPU's own bf16 matmuls. A CPU without the instruction runs the same kernels on a plain form of it."""

import pytest
import torch

from mhc.backends import cpu, portable
from mhc.backends.cpu import grouped
from tests.compare import assert_near

COUNTS = [0, 25, 1, 0, 777, 6]
SHAPES = [(2, 1), (34, 47), (530, 277)]


@pytest.fixture(autouse=True)
def our_kernel(monkeypatch):
    monkeypatch.setattr(grouped, "pairs_bf16", lambda: True)
    monkeypatch.delattr(portable, "grouped_mm")
    monkeypatch.delattr(portable, "grouped_mm_weight")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), SHAPES)
def test_rows_times_weights_that_are_rounded_on_the_way(depth, columns, transposed, dtype):
    rows = torch.randn(1 + (sum(COUNTS) + 3) * depth).bfloat16()[1:].view(-1, depth)  # On no 4-byte boundary.
    matrices = (torch.randn(6, columns, depth).mT if transposed else torch.randn(6, depth, columns)).to(dtype)
    parts = rows.double().split([*COUNTS, 3])
    want = torch.cat([part @ matrix.bfloat16().double() for part, matrix in zip(parts, matrices, strict=False)])
    got = cpu.grouped_mm(rows, matrices, torch.tensor(COUNTS, dtype=torch.int32))
    torch.testing.assert_close(got[:-3].double(), want, rtol=2**-8, atol=1e-4)
    assert got[-3:].eq(0).all()


@pytest.mark.parametrize(("height", "columns"), [(1, 1), (33, 47), *SHAPES])
def test_weight_gradients_are_summed_in_fp32_over_each_experts_own_rows(height, columns):
    left, right = (torch.randn(sum(COUNTS) + 3, width).bfloat16() for width in (height, columns))
    left[-3:] = right[-3:] = torch.nan
    parts = (side[:-3].double().split(COUNTS) for side in (left, right))
    want = torch.stack([a.T @ b for a, b in zip(*parts, strict=True)])
    assert_near(cpu.grouped_mm_weight(left, right, torch.tensor(COUNTS, dtype=torch.int32), torch.float32), want, 1e-5)
