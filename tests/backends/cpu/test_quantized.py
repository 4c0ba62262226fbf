"""The CPU's quantised matmul is exact."""

import subprocess

import pytest
import torch

from mhc.backends import cpu, portable
from mhc.backends.cpu import loader


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (1, 4), (4, 1), (277, 530), (2051, 150)])
def test_int8_equals_the_portable_path_bit_for_bit(depth, columns, transposed):
    counts, rows = torch.tensor([0, 25, 1, 0, 6], dtype=torch.int32), torch.randn(35, depth)
    matrices = torch.randn(5, columns, depth).mT if transposed else torch.randn(5, depth, columns)
    rows[0], rows[1], rows[2], matrices[1, :, 0] = 1, -1, 0, 1  # The largest sums, and a row of zeros.

    def run(b):
        weight = b.quantize_weight(matrices, "int8")
        assert weight[0].ndim == (3 if b is portable else 5)
        return b.quantized_mm(*b.quantize_rows(rows, "int8"), *weight, counts, torch.float32)

    assert torch.equal(run(cpu), run(portable))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu_name", "instruction"),
    [("skylake-avx512", "vpmaddwd"), ("cascadelake", "vpdpbusd"), ("alderlake", "vpdpbusd")],
)
def test_it_builds_for_other_cpus(cpu_name, instruction):
    found = loader.compiler()
    command = [*found.command, *found.options, f"-march={cpu_name}", "-S", "-o-", loader.SOURCES / "quantized.cpp"]
    assert instruction in subprocess.check_output(command, text=True)
