"""Every kernel that Triton would build for a training step is one that the first-use check has run."""

import inspect

import pytest
import torch

import mhc
from mhc.backends import selfcheck
from mhc.backends import triton as backend
from tests.backends.triton.dataless import dataless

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
