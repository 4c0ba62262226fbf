import functools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import mhc
from mhc import ops
from mhc.backends import UnavailableError, choice, cpu, selfcheck, used
from mhc.backends.cpu import loader
from mhc.backends.interface import OPS
from mhc.errors import UsageError
from tests import reference
from tests.compare import assert_near, forward_backward


@pytest.fixture
def new_process(monkeypatch):
    """Nothing has been loaded, checked or warned of yet."""
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "_unchecked", {})
    monkeypatch.setattr(choice, "_warned", set())
    for name in ("compiler", "_library_or_fault"):
        monkeypatch.setattr(loader, name, functools.cache(getattr(loader, name).__wrapped__))


@pytest.fixture
def transposed_write(new_process, monkeypatch):
    write = cpu.write
    monkeypatch.setattr(cpu, "write", lambda x, y, post, res: write(x, y, post, res.mT.contiguous()))


def step():
    layer = mhc.HyperConnection(8, mhc.MoE(8, 4, 4, 2, quant="int8"))
    return forward_backward(lambda x: (layer(x), ops.sinkhorn(x[..., :4])), torch.randn(3, 4, 8))


def test_auto_takes_the_fused_kernels_where_they_apply():
    step()
    branches = mhc.MoE(8, 4, 4, 2, expert_quant="int8"), torch.sin
    mhc.HyperSequential(*(mhc.HyperConnection(8, branch) for branch in branches))(torch.randn(3, 4, 8))
    assert set(used().values()) == {"cpu"}
    assert set(OPS) <= set(used())
    ops.sinkhorn(torch.randn(3, 3).double())
    assert used()["sinkhorn"] == "portable"


def test_a_named_back_end_runs_or_raises(monkeypatch):
    with mhc.use_backend("cpu"), pytest.raises(UnavailableError, match="float64"):
        ops.sinkhorn(torch.randn(4, 4).double())
    monkeypatch.setenv("MHC_BACKEND", "portable")
    step()
    assert set(used().values()) == {"portable"}
    monkeypatch.setenv("MHC_BACKEND", "gpu")
    with pytest.raises(UsageError, match=r"MHC_BACKEND 'gpu'.*triton"):
        step()


@pytest.mark.parametrize(("forward", "backward"), [("portable", "cpu"), ("cpu", "portable")])
def test_backward_uses_what_forward_used(forward, backward):
    with mhc.use_backend(forward):
        out = mhc.HyperConnection(8, mhc.MoE(8, 4, 4, 2))(torch.randn(3, 4, 8, requires_grad=True))
    mhc.backends.clear_used()
    with mhc.use_backend(backward):
        out.sum().backward()
    assert set(used().values()) == {forward}


def test_a_portable_read_still_gets_the_best_sinkhorn(monkeypatch):
    monkeypatch.setattr(cpu, "OPS", ("sinkhorn",))
    ops.read_streams(torch.randn(3, 4, 8), *reference.parameters(4, 8))
    assert used() == {"read_streams": "portable", "sinkhorn": "cpu"}


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "c++ -fno-such-flag"])
def test_without_a_working_compiler(new_process, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(RuntimeWarning, match="cpu back end is unavailable: the compiler") as warned:
        step(), step()
    assert len(warned) == 1
    assert set(used().values()) == {"portable"}
    with mhc.use_backend("cpu"), pytest.raises(UnavailableError, match="the compiler"):
        step()


def test_a_wrong_kernel_is_caught_at_first_use(transposed_write):
    inputs = torch.randn(3, 4, 8), torch.randn(3, 8), torch.randn(3, 4), torch.randn(3, 4, 4)
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="write_streams failed its self-check") as warned:
        outs = [ops.write_streams(*inputs) for _ in range(2)]
    assert len(warned) == 1
    assert torch.equal(torch.get_rng_state(), state)
    assert_near(outs[0], reference.write(*inputs))


@pytest.fixture
def swiglu_checks(new_process, monkeypatch):
    """`count` checks of SwiGLU have begun. Each raises `error` if that is set, and `sign` is the kernel's."""
    checks, right = SimpleNamespace(count=0, error=None, sign=1), cpu.swiglu

    def swiglu(pre, limit):
        if len(pre) == selfcheck.CPU_TOKENS:
            checks.count += 1
            if checks.error:
                raise checks.error
        return checks.sign * right(pre, limit)

    monkeypatch.setattr(cpu, "swiglu", swiglu)
    return checks


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("no room"), MemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")],
    ids=["torch", "python", "cublas"],
)
def test_a_check_that_runs_out_of_memory_is_tried_again(swiglu_checks, error):
    pre, swiglu_checks.error = torch.randn(3, 8, requires_grad=True), error
    with pytest.warns(RuntimeWarning, match="out of memory and will be tried again") as warned:
        outs = [ops.swiglu(pre) for _ in range(9)]
    assert (len(warned), swiglu_checks.count, used()) == (1, 3, {"swiglu": "cpu"})
    swiglu_checks.error = None
    assert_near(*(torch.autograd.grad(out.sum(), pre)[0] for out in (outs[0], reference.swiglu(pre))))
    assert (swiglu_checks.count, used()) == (4, {"swiglu": "cpu"})
    for _ in range(20):
        ops.swiglu(pre)
    assert swiglu_checks.count == 4


def test_a_kernel_that_ran_before_it_failed_its_check_stops_the_program(swiglu_checks):
    swiglu_checks.error, swiglu_checks.sign = MemoryError(), -1
    with pytest.warns(RuntimeWarning, match="out of memory"):
        out = ops.swiglu(torch.randn(3, 8, requires_grad=True))
    swiglu_checks.error = None
    for work in (out.sum().backward, lambda: ops.swiglu(torch.randn(3, 8))):
        with pytest.raises(UnavailableError, match="results so far may be wrong"):
            work()


def test_no_check_runs_while_a_graph_is_captured(swiglu_checks, monkeypatch):
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    with pytest.warns(RuntimeWarning, match="run a step before the capture"):
        ops.swiglu(torch.randn(3, 8)), ops.swiglu(torch.randn(3, 8))
    assert (swiglu_checks.count, used()) == (0, {"swiglu": "cpu"})
    monkeypatch.delattr(torch.cpu, "is_current_stream_capturing")
    ops.swiglu(torch.randn(3, 8))
    assert swiglu_checks.count == 1


def test_a_kernel_that_is_wrong_only_past_its_first_tile_is_caught(new_process, monkeypatch):
    right = cpu.swiglu
    monkeypatch.setattr(cpu, "swiglu", lambda pre, limit: right(pre, limit) * (torch.arange(len(pre)) < 64)[:, None])
    with pytest.warns(RuntimeWarning, match="swiglu failed its self-check"):
        ops.swiglu(torch.randn(3, 8))


@pytest.mark.parametrize("context", [torch.inference_mode, functools.partial(torch.autocast, "cpu")])
def test_the_first_use_may_come_in_any_mode(new_process, context):
    with context():
        mhc.HyperConnection(8, mhc.MoE(8, 4, 4, 2, quant="int8"))(torch.randn(3, 4, 8))
    assert set(used().values()) == {"cpu"}


def test_a_kernel_that_is_first_used_under_autocast_is_kept(new_process, recwarn):
    with torch.autocast("cpu", torch.bfloat16):
        mhc.models.Transformer(dim=32, layers=1)(torch.zeros(torch.get_num_threads(), 9, dtype=torch.int64))
    assert (used()["attention"], recwarn.list) == ("cpu", [])


def test_importing_loads_nothing_heavy_and_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MHC_CACHE_DIR", str(tmp_path / "cache"))
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, mhc; print(*sys.modules)"], text=True).split()
    assert not {"lightning", "hydra", "transformers", "triton", "mhc.backends.cpu", "torch._dynamo"} & set(loaded)
    assert not (tmp_path / "cache").exists()
