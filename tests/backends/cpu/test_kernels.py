"""What the contract suite's small inputs cannot reach: threads, exact rounding and other vector widths."""

import os
import subprocess
import sys

import pytest
import torch

import mhc
from mhc import ops
from mhc.backends import cpu, portable, selfcheck
from mhc.backends.cpu import grouped, loader
from mhc.backends.interface import Bins, Call
from tests.compare import assert_near, forward_backward


@pytest.fixture(autouse=True)
def fused():
    threads = torch.get_num_threads()
    with mhc.use_backend("cpu"):
        yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("op", cpu.OPS)
@pytest.mark.parametrize(("threads", "dim", "dtype"), [(2, 128, torch.float32), (3, 137, torch.bfloat16)], ids=str)
def test_threads_agree_with_the_portable_path_and_repeat_exactly(op, threads, dim, dtype):
    torch.set_num_threads(threads)
    tokens, bins = (2101 if op == "sinkhorn" else 203), Bins(8, 1, 7)
    call = Call(op, torch.device("cpu"), dtype, tokens, dim, 4, top_k=3, quant="int8", bins=bins, experts=4, out_dim=9)
    run = selfcheck.trial(call)
    assert selfcheck.error(cpu, run) < (2e-5 if dtype == torch.float32 else 2e-3)
    assert all(a is b or torch.equal(a, b) for a, b in zip(run(cpu), run(cpu), strict=True))


def test_the_thread_count_is_pytorchs():
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert loader.threads_for(torch.empty(2**20)) == threads


def same(a, b):
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(a[~a.isnan()], b[~b.isnan()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_pytorchs_for_every_value(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    post, res = torch.ones(2), torch.zeros(2, 2)
    assert same(ops.write_streams(torch.zeros(2, len(every)), every, post, res)[0], every.float())
    # Each value, each midpoint between two, and the floats next to those.
    wide = torch.cat([every.float(), every[:-1].float() / 2 + every[1:].float() / 2, torch.tensor([65520, 3.4e38])])
    wide = torch.cat([wide, wide.nextafter(2 * wide), wide.nextafter(wide / 2)])
    assert same(ops.write_streams(torch.zeros(2, len(wide), dtype=dtype), wide, post, res)[0], wide.to(dtype))


def test_fp8_codes_are_pytorchs():
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    x, expert_idx = x[x.abs() <= 448][None], torch.zeros(1, 1, dtype=torch.int32)
    want = x.to(torch.float8_e4m3fn)
    assert torch.equal(ops.dispatch(x, expert_idx, 1, quant="fp8").rows.view(torch.int8), want.view(torch.int8))
    assert torch.equal(ops.dispatch(x, expert_idx, 1, quant="fp8", dequantize=True).rows, want.float())


def test_the_exponential_is_accurate_over_its_range():
    gate = torch.linspace(-80, 80, 20001)
    got = forward_backward(ops.swiglu, torch.cat([gate, torch.ones_like(gate)]))[0]
    torch.testing.assert_close(got.double(), torch.nn.functional.silu(gate.double()), rtol=6e-7, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-DLANES=4", "-DLANES=16 -DINT8_TERMS=4 -fno-openmp"])
def test_the_contract_holds_in_other_builds(flags):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "tests/contract",
        __file__,
        "tests/backends/cpu/test_quantized.py",
        "-k",
        "cpu",
    ]
    done = subprocess.run(command, env=os.environ | {"CXXFLAGS": flags}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("own_kernel", [True, False])
def test_products_across_the_edges_of_blocks(monkeypatch, threads, own_kernel):
    torch.set_num_threads(threads)
    monkeypatch.setattr(grouped, "blas_is_slow", lambda: own_kernel)
    monkeypatch.delattr(*((portable, "grouped_mm") if own_kernel else (grouped, "library")))
    counts = torch.tensor([0, 301, 1, 0, 17, 0])
    rows, weight = torch.randn(322, 277), torch.randn(6, 530, 277)

    def formula(rows, weight):
        parts = [part @ matrix.T for part, matrix in zip(rows[:319].split(counts.tolist()), weight, strict=True)]
        return torch.cat([*parts, rows.new_zeros(3, 530)])

    got = forward_backward(lambda *inputs: ops.grouped_linear(*inputs, counts), rows, weight)
    assert_near(got, forward_backward(formula, rows.double(), weight.double()), 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp32_rows_take_narrower_matrices(dtype):
    rows, matrices = torch.randn(5, 8), torch.randn(1, 8, 6).to(dtype)
    got = cpu.grouped_mm(rows, matrices, torch.tensor([5], dtype=torch.int32))
    assert_near(got, rows.double() @ matrices[0].double(), 1e-6)
