"""A reading does not depend on how the passes were run, and taking one changes nothing."""

import copy
import functools
import math
import pickle
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mhc
from mhc.diagnostics import HealthMonitor
from mhc.errors import UsageError
from tests.diagnostics.toys import DIM, STREAMS, Net, assert_same, reading, streams

KEEP_PRODUCTS = [torch.ops.aten.bmm.default, torch.ops.aten.addmm.default, torch.ops.aten.sum.dim_IntList]
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, KEEP_PRODUCTS),
    },
}


def backward(out):
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(2)))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("mode", ["plain", "replay", *CHECKPOINTS])
def test_recomputation_changes_neither_the_reading_nor_the_gradients(mode):
    model, unwatched, x = Net(recompute=mode == "replay"), Net(), streams().requires_grad_()
    backward(unwatched(x))
    monitor = HealthMonitor(model)
    with monitor.watch():
        if mode in CHECKPOINTS:
            out = functools.reduce(lambda x, layer: checkpoint(layer, x, **CHECKPOINTS[mode]), model.stack, x)
        else:
            out = model(x)
        backward(out)
    assert_same(monitor.read(), reading(Net(), x))
    torch.testing.assert_close(gradients(model), gradients(unwatched))


@pytest.mark.parametrize("whole_model", [True, False])
def test_unequal_micro_batches_add_up_to_the_batch(whole_model):
    model, x = Net(), streams()
    monitor = HealthMonitor(model)
    with monitor.watch():
        for part in x.split([1, 1, 0, 2]):
            backward((model if whole_model else model.stack)(part))
    assert_same(monitor.read(), reading(model, x))
    assert monitor.read().summary == {}


def test_masked_tokens_do_not_count_though_they_hold_nan():
    model, x = Net(), streams()
    mask = torch.arange(5) < torch.tensor([[5], [2], [0], [1]])
    padded = torch.where(mask[..., None, None], x, math.nan)
    assert_same(reading(model, padded, mask=mask.long()), reading(model, x[mask]))
    assert reading(model, padded, mask=mask & False).summary == {}
    assert math.isnan(reading(model, padded).summary["gain_forward"])

    moe = model.stack[1].branch  # An MoE's own mask needs no repeating.
    assert_same(reading(moe, padded[:, :, 0], mask), reading(moe, x[mask][:, 0]))


def test_a_caller_that_owns_its_branches_is_watched_too():
    model, x = Net(), streams()
    monitor, expected = HealthMonitor(model), reading(model, x)
    with monitor.watch():
        for connection in model.stack:
            h, state = connection.read(x)
            x = connection.write(state, connection.branch(h))
    assert_same(monitor.read(), expected)


def test_a_layer_used_twice_counts_twice_in_the_product():
    layer = Net().stack[0]
    looped = reading(nn.Sequential(layer, layer), streams())
    unrolled = reading(nn.Sequential(layer, copy.deepcopy(layer)), streams())
    assert looped.connections == {"0": unrolled.connections["0"], "0#2": unrolled.connections["1"]}


def test_autocast_does_not_reach_the_metrics():
    layers = [mhc.HyperConnection(DIM, torch.zeros_like, streams=STREAMS) for _ in range(3)]
    with torch.autocast("cpu"):
        health = reading(nn.Sequential(*layers), streams())
    assert health == reading(nn.Sequential(*layers), streams())


def test_a_model_that_was_compiled_before_is_watched():
    class Doubled(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = mhc.nn.Router(DIM, 4, 2, losses=None, balancer=None)

        def forward(self, x):
            return 2 * self.router(x).weights

    model, x = Doubled(), streams()[0]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(x)
    assert_same(reading(compiled, x), reading(model, x))


def test_nothing_stays_on_the_model_even_after_an_error():
    model = Net()
    monitor = HealthMonitor(model)
    with pytest.raises(UsageError, match=r"\[5, 4\].*\[4, 5\]"), monitor.watch(torch.ones(5, 4, dtype=torch.bool)):
        model(streams())
    for module in model.modules():
        assert not any([module._forward_hooks, module._forward_pre_hooks, getattr(module, "_observers", None)])
    model(streams())
    assert monitor.read().summary == {}
    assert b"HealthMonitor" not in pickle.dumps(model)


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="Linear has no HyperConnection"):
        HealthMonitor(nn.Linear(2, 2))
    monitor = HealthMonitor(Net())
    with pytest.raises(UsageError, match="bool or integer"), monitor.watch(torch.zeros(4, 5)):
        pass
    with monitor.watch(), pytest.raises(UsageError, match="watching already"), monitor.watch():
        pass


def one_of_two_ranks(rank, store, expected):
    """The ranks share a batch unevenly, and then leave all of it to rank 1."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2, timeout=timedelta(minutes=2))
    model, x = Net(), streams()
    assert_same(reading(model, x.split([1, 3])[rank]), expected)
    monitor = HealthMonitor(model)
    if rank == 1:
        with monitor.watch():
            model(x)
    assert_same(monitor.read(), expected)
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="forks, which saves each rank its imports")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_two_ranks_read_what_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = (tmp_path / "store", reading(Net(), streams()))
    torch.multiprocessing.start_processes(one_of_two_ranks, arguments, nprocs=2, start_method="fork")
