"""A small model of a user's own, and a comparison of readings."""

import pytest
import torch
from torch import nn

import mhc
from mhc.diagnostics import HealthMonitor

DIM, STREAMS, EXPERTS = 8, 3, 4


class Net(nn.Module):
    """Three connections whose matrices differ from token to token; the middle one holds an MoE."""

    def __init__(self, kind="hc", recompute=False, **moe):
        super().__init__()
        torch.manual_seed(0)
        branches = [nn.Linear(DIM, DIM), mhc.MoE(DIM, 8, EXPERTS, 2, quant="int8", **moe), nn.Linear(DIM, DIM)]
        connections = [mhc.HyperConnection(DIM, branch, streams=STREAMS, kind=kind) for branch in branches]
        for connection in connections:
            nn.init.normal_(connection.weight, std=0.2)
            nn.init.constant_(connection.scale, 0.5)
        self.stack = mhc.HyperSequential(*connections, recompute=recompute)

    def forward(self, x):
        return self.stack(x)


def streams(batch=4, length=5):
    return torch.randn(batch, length, STREAMS, DIM, generator=torch.Generator().manual_seed(1))


def reading(model, *inputs, mask=None):
    monitor = HealthMonitor(model)
    with monitor.watch(mask):
        model(*inputs)
    return monitor.read()


def assert_same(health, expected):
    for kind in ("connections", "experts"):
        ours, theirs = getattr(health, kind), getattr(expected, kind)
        assert list(ours) == list(theirs)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert health.summary == pytest.approx(expected.summary, rel=1e-4, abs=1e-5)
