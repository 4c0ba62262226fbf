"""The CPU's quantised matmul is exact, and its weights are quantised once for as long as they stay the same."""

import gc
import subprocess
from unittest.mock import patch

import pytest
import torch

import mhc
from mhc.backends import cpu, portable
from mhc.backends.cpu import loader, quantized
from tests.compare import forward_backward


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (1, 4), (4, 1), (277, 530), (2051, 150)])
def test_int8_equals_the_portable_path_bit_for_bit(monkeypatch, depth, columns, transposed, onednn):
    monkeypatch.setattr(quantized, "onednn_wins", lambda: onednn)
    counts, rows = torch.tensor([0, 25, 1, 0, 6], dtype=torch.int32), torch.randn(35, depth)
    matrices = torch.randn(5, columns, depth).mT if transposed else torch.randn(5, depth, columns)
    rows[0], rows[1], rows[2], matrices[1, :, 0] = 1, -1, 0, 1  # The largest sums, and a row of zeros.

    def run(b):
        weight = b.quantize_weight(matrices, "int8")
        assert weight[0].ndim == (3 if onednn or b is portable else 5)
        return b.quantized_mm(*b.quantize_rows(rows, "int8"), *weight, counts, torch.float32)

    assert torch.equal(run(cpu), run(portable))


def test_onednn_is_tried_only_with_its_instructions(monkeypatch):
    for features in ([], ["avx512_vnni"]):
        monkeypatch.setattr(quantized, "cpu_has", lambda *names, features=features: bool(set(features) & set(names)))
        with patch.object(quantized.timeit, "repeat", side_effect=[[1.0], [2.0]]):
            assert quantized.onednn_wins.__wrapped__() == bool(features)


def edits():
    yield "optimiser", lambda weight: torch.optim.SGD([weight], 1.0).step()
    yield "fused optimiser", lambda weight: torch.optim.AdamW([weight], 0.1, fused=True).step()
    yield "data", lambda weight: weight.data[2, -1, -1].add_(9)
    yield "two signs", lambda weight: weight.data.view(-1)[:129:128].neg_()
    yield "numpy", lambda weight: weight.detach().numpy()[0].fill(1)
    yield "swapped experts", lambda weight: weight.data.copy_(weight.data.flip(0))


@pytest.mark.parametrize("edit", dict(edits()))
@pytest.mark.parametrize("autocast", [False, True])
def test_weights_are_quantised_once_a_step_and_never_stale(edit, autocast):
    moe, x = mhc.MoE(24, 10, 4, 4, quant="int8", expert_quant="int8"), torch.randn(9, 24)

    def run(backend):
        with mhc.use_backend(backend), torch.autocast("cpu", enabled=autocast):
            return forward_backward(moe, x)

    quantized.onednn_wins()  # Its first call quantises a matrix of its own.
    with patch.object(quantized, "_panels", wraps=quantized._panels) as quantising:
        before, _ = run("cpu"), run("cpu")
        assert quantising.call_count == 4  # Two weights, each way round.
        moe.experts.down.grad = torch.ones_like(moe.experts.down)
        dict(edits())[edit](moe.experts.down)
        after = run("cpu")
        assert quantising.call_count == 6
    assert not torch.equal(after[0], before[0])
    quantized._quantized.clear()
    assert all(map(torch.equal, after, run("cpu")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_to_any_one_value_is_noticed(dtype):
    weight = torch.randn(3, 11, 13).to(dtype)
    kept = cpu.quantize_weight(weight, "int8")[0]
    for value in weight.data.view(-1):
        assert cpu.quantize_weight(weight, "int8")[0] is kept
        value.neg_()
        stale, kept = kept, cpu.quantize_weight(weight, "int8")[0]
        assert kept is not stale


def test_the_codes_go_with_their_weight():
    weight = torch.randn(2, 8, 8)
    gc.collect()
    held = len(quantized._quantized)
    cpu.quantize_weight(weight, "int8")
    assert len(quantized._quantized) == held + 1
    del weight
    assert len(quantized._quantized) == held


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu_name", "instruction"),
    [("skylake-avx512", "vpmaddwd"), ("cascadelake", "vpdpbusd"), ("alderlake", "vpdpbusd")],
)
def test_it_builds_for_other_cpus(cpu_name, instruction):
    found = loader.compiler()
    command = [*found.command, *found.options, f"-march={cpu_name}", "-S", "-o-", loader.SOURCES / "quantized.cpp"]
    assert instruction in subprocess.check_output(command, text=True)
