"""The reference model's CPU kernels against torch's own ops in float64."""

import math
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional as F

import mhc
from mhc.backends import cpu, interface
from mhc.backends.cpu import grouped, loader
from mhc.models.attention import rotations
from mhc.ops.cross_entropy import linear_cross_entropy
from mhc.ops.dense import fused
from tests.compare import TOLERANCE, assert_near, forward_backward


def matches(function, formula, *inputs):
    want = forward_backward(formula, *(x.double() if x.is_floating_point() else x for x in inputs))
    assert_near(forward_backward(function, *inputs), want, TOLERANCE[inputs[0].dtype] / 5)


@pytest.mark.parametrize(("dim", "dtype"), [(3, torch.float32), (64, torch.float32), (37, torch.bfloat16)], ids=str)
def test_rms_norm(on_cpu, dim, dtype):
    inputs = torch.randn(3, 5, dim).to(dtype), torch.randn(dim).to(dtype)
    matches(lambda x, w: fused.rms_norm(x, w, 1e-6), lambda x, w: F.rms_norm(x, [dim], w, 1e-6), *inputs)


@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "dim"),
    [(1, 1, 1, 2), (7, 4, 2, 6), (48, 2, 2, 16), (131, 3, 1, 40), (64, 2, 1, 64)],
)
def test_attention(on_cpu, length, heads, kv_heads, dim):
    qkv = 2 * torch.randn(2, length, heads + 2 * kv_heads, dim)

    def formula(qkv):
        turn = torch.polar(
            torch.ones(()).double(), torch.arange(length)[:, None] * 100 ** -(torch.arange(0, dim, 2).double() / dim)
        )
        q, k, v = qkv.transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
        q, k = (
            torch.cat(torch.view_as_real(torch.complex(*part.chunk(2, -1)) * turn).unbind(-1), -1) for part in (q, k)
        )
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    matches(lambda qkv: fused.attention(qkv, *rotations(0, length, dim, 100, qkv), heads), formula, qkv)


@pytest.mark.parametrize("vocab", [1, 5, 32, 257])
def test_cross_entropy(on_cpu, vocab):
    inputs = 9 * torch.randn(11, 6), torch.randn(vocab, 6), torch.randint(vocab, (11,))
    matches(linear_cross_entropy, lambda x, weight, targets: F.cross_entropy(x @ weight.T, targets), *inputs)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_logit_that_is_not_finite_shows_in_its_loss(bad):
    logits = torch.zeros(40, 40).fill_diagonal_(bad)[:, :37].contiguous()
    assert cpu.cross_entropy(logits, torch.zeros(40).long())[0].isfinite().tolist() == [False] * 37 + [True] * 3


def test_no_argument_reaches_a_kernel_as_another_type():
    kernel, pre, out = loader.library("experts").swiglu, torch.ones(1, 4), torch.zeros(1, 2)
    loader.launch(kernel, torch.tensor(1), True, torch.tensor([2]), torch.float32, torch.tensor(9), pre, out)
    assert_near(out, F.silu(torch.ones(1, 2)))
    with pytest.raises(TypeError):
        loader.launch(kernel, 1, 1.0, 2, torch.float32, 9.0, pre, out)
    with pytest.raises(TypeError, match="contiguous"):
        loader.launch(kernel, 1, 1, 2, torch.float32, 9.0, torch.ones(1, 1).expand(1, 4), out)
    with pytest.raises(TypeError, match="int32"):
        cpu.combine(pre, torch.zeros(1, 1).long(), torch.ones(1, 1))


FAST_MATHS = """
import torch, mhc
x, ids = torch.randn(9, 40), torch.zeros(9, 1).int()
results = []
for name in ("cpu", "portable"):
    with mhc.use_backend(name):
        results.append(mhc.ops.dispatch(x, ids, 1, quant="int8", dequantize=True).rows)
assert torch.equal(*results)
assert torch.tensor(1e-40) * 1 != 0 and 5e-324 * 1 != 0
"""


@pytest.mark.slow
def test_fast_maths_flags_change_neither_results_nor_the_process():
    flags = "-Ofast -ffast-math -funsafe-math-optimizations"
    subprocess.run([sys.executable, "-c", FAST_MATHS], env=os.environ | {"CXXFLAGS": flags}, check=True)


def test_fast_maths_flags_are_left_out(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-O3 -ffast-math -Ofast -ffinite-math-only")
    found = mhc.backends.cpu.compiler.find_compiler()
    assert found.options[-1] == "-O3"
    assert "__FAST_MATH__" not in found.target


@pytest.mark.parametrize(("rows", "dim", "out"), [(70, 300, 33), (17, 5, 530), (3, 8, 2), (20, 0, 20)])
def test_linear(on_cpu, monkeypatch, rows, dim, out):
    monkeypatch.setattr(grouped, "blas_is_slow", lambda: True)
    matches(mhc.ops.linear, F.linear, torch.randn(2, rows, dim), torch.randn(out, dim))


def test_linear_has_every_derivative():
    x, weight = torch.randn(20, 17, requires_grad=True), torch.randn(18, 17, requires_grad=True)

    def derivatives(linear):
        first = torch.autograd.grad(linear(x, weight).sin_().sum(), [x, weight], create_graph=True)
        second = torch.autograd.grad(sum(part.square().sum() for part in first), [x, weight])
        return [*second, torch.func.jvp(linear, (x, weight), (x, weight))[1]]

    assert_near(derivatives(mhc.ops.linear), derivatives(F.linear))


@pytest.mark.parametrize("fast", [False, True])
def test_bf16_matmuls_run_in_bf16_where_the_cpu_has_the_instructions(monkeypatch, fast):
    monkeypatch.setattr(interface, "_FAST_BF16", fast)
    monkeypatch.setattr(grouped, "pairs_bf16", lambda: False)  # As with AMX.
    moe, x, seen = mhc.MoE(16, 8, 4, 2), torch.randn(9, 16), set()
    want = forward_backward(moe, x, parameters=moe.parameters())
    with patch.object(torch, "mm", lambda a, b, out: seen.add(a.dtype) or out.copy_(a @ b)), torch.autocast("cpu"):
        assert_near(forward_backward(moe, x, parameters=moe.parameters()), want, TOLERANCE[torch.bfloat16])
    assert (torch.bfloat16 in seen) == fast
