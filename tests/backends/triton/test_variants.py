"""Every kernel that Triton would build for a training step is one that the first-use check has run."""

import inspect

import pytest
import torch

import mhc
from mhc.backends import choice, cpu, portable, selfcheck
from mhc.backends import triton as backend
from mhc.backends.interface import Call
from tests.backends.triton.dataless import dataless

FP32 = torch.float32
DIM = 1040  # wider than any tile


def built(kernel, args, settings):
    """What Triton tells kernels apart by: constants, dtypes, None, and integers that are 1 or multiples of 16."""
    generic = getattr(kernel, "do_not_specialize", None) or getattr(kernel, "kwargs", {}).get("do_not_specialize") or ()

    def facts(name, value):
        if torch.is_tensor(value):
            return value.dtype
        return (value == 1, value % 16 == 0) if type(value) is int and name not in generic else type(value)

    arguments = map(facts, inspect.signature(kernel.fn).parameters, args)
    return kernel.fn.__name__, *arguments, *sorted(item for item in settings.items() if item[0] != "grid")


def kernels_of(work):
    from mhc.backends.triton.streams import write_kernel

    found = set()
    with mhc.use_backend("triton"), dataless(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(write_kernel), "run", lambda self, *args, **settings: found.add(built(self, args, settings)))
        work()
    return found


def trained(layer, *shape, dtype=torch.bfloat16):
    layer.to("meta", dtype)

    def step():
        for tokens in (1, 16, 333):
            layer(torch.empty(tokens, *shape, device="meta", dtype=dtype, requires_grad=True)).sum().backward()

    return step


def connections(stack, branch=torch.sin, **options):
    return stack(*(mhc.HyperConnection(DIM, branch, streams=3) for _ in range(3)), **options)


def smoothed():
    x, ids = torch.empty(50, DIM, device="meta"), torch.empty(50, 5, device="meta", dtype=torch.int32)
    for rows in (1, 3):
        options = {"quant": "int8", "scale": x[:rows], "capacity": 16, "expert_range": (4, 7), "check_ids": False}
        mhc.ops.dispatch(x, ids, 9, **options)


STEPS = {
    "connections": lambda: trained(connections(mhc.HyperSequential, recompute=True), 3, DIM),
    "a bf16 branch": lambda: trained(connections(mhc.HyperSequential, torch.Tensor.bfloat16), 3, DIM, dtype=FP32),
    "one connection": lambda: trained(mhc.HyperConnection(DIM, torch.sin, kind="lite"), 4, DIM),
    "single pass": lambda: trained(connections(mhc.SinglePassSequential, torch.Tensor.bfloat16), 3, DIM, dtype=FP32),
    "int8 experts": lambda: trained(mhc.MoE(DIM, 608, 9, 3, quant="int8", expert_quant="int8"), DIM),
    "fp8 experts": lambda: trained(mhc.MoE(DIM, 600, 17, 5, expert_quant="fp8"), DIM, dtype=FP32),
    "moe": lambda: trained(mhc.MoE(DIM, 600, 9, 3, quant="int8", capacity_factor=1.0, swiglu_limit=7), DIM),
    "smoothed dispatch": lambda: smoothed,
}


@pytest.mark.parametrize("name", STEPS)
def test_the_check_runs_each_kernel_of_the_step(device, monkeypatch, name):
    calls = set()
    monkeypatch.setattr(backend, "load", calls.add)
    needed = kernels_of(STEPS[name]())
    trials = [selfcheck.trial(call) for call in {selfcheck.small(call) for call in calls}]
    assert needed
    assert needed - kernels_of(lambda: [trial(backend) for trial in trials]) == set()


def test_a_stack_needs_few_kernels(device):
    """Its first connection has no write to undo, and yet shares the others' backward."""
    names = [name for name, *_ in kernels_of(trained(connections(mhc.HyperSequential), 3, DIM))]
    assert (names.count("project_backward_kernel"), len(names)) == (1, 11)


@pytest.mark.parametrize("sizes", [{"top_k": 3}, {"dim": DIM}], ids=str)
def test_a_kernel_that_is_wrong_only_at_the_users_sizes_is_caught(monkeypatch, sizes):
    def combine(rows, dest, weights):
        return right(rows, dest, weights) * (1 if (rows.shape[1], dest.shape[1]) == (8, 2) else -1)

    right, usual = cpu.combine, Call("combine", torch.device("cpu"), torch.float32, 100, 8, top_k=2)
    monkeypatch.setattr(cpu, "combine", combine)
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())
    assert choice.choose("auto", usual) is cpu
    with pytest.warns(RuntimeWarning, match="combine failed its self-check"):
        assert choice.choose("auto", usual._replace(**sizes)) is portable
    assert choice.choose("auto", usual._replace(tokens=7)) is cpu
