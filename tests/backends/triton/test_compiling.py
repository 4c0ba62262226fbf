"""The kernels compile for GPUs that are not here, and fit them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Bytes of shared memory that a program may have. sm_80's kernels also run on sm_86 and sm_89, which have least.
SHARED = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}


def compile_all(cache, *options):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.triton.compiling", *options],
        env=env | {"TRITON_CACHE_DIR": str(cache)},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    *kernels, summary = map(json.loads, done.stdout.splitlines())
    return kernels, summary


# One test, so that parallel workers do not each compile everything.
@pytest.mark.parametrize(
    "options", [[], pytest.param(["--all"], marks=[pytest.mark.slow, pytest.mark.timeout(3600)])], ids=["quick", "all"]
)
def test_every_kernel_compiles_and_fits(tmp_path, options):
    kernels, summary = compile_all(tmp_path, *options)

    sources = Path(__file__).parents[3].glob("mhc/backends/triton/*.py")
    assert len(summary["functions"]) == sum(path.read_text().count("@triton.jit") for path in sources)
    for target in SHARED if options else ["sm_90"]:
        assert {k["kernel"] for k in kernels if k["target"] == target} == set(summary["kernels"]), target
    assert [k for k in kernels if k["shared"] > SHARED[k["target"]]] == []
    # 8-bit operands reach the tensor cores as they are, but for fp8 on sm_80, which has none for it.
    matmuls = {(k["target"], k["case"]): k for k in kernels if k["kernel"] == "grouped_matmul_kernel"}
    for target in ("sm_80", "sm_90"):
        assert matmuls[target, "quantized bfloat16 4096 int8"][".s8.s8"]
        assert matmuls[target, "quantized bfloat16 4096 fp8"][".e4m3.e4m3"] == (target == "sm_90")
    assert ("gfx942", "quantized bfloat16 4096 fp8") in matmuls

    hopper = [k for k in kernels if k["target"] == "sm_90"]
    assert [k for k in hopper if k["spilled"] and k["tile"] == 0] == []
    # fp32 matmuls are not narrowed, sums have a fixed order, and int8-static rounds its product before it adds.
    assert [k for k in hopper if k["tf32"] or k["atom."] or k["fma.rn.f16"]] == []

    assert summary["left_out_of_cache_keys"] == []
