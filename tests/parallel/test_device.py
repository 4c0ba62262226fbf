"""The default device, with a stand-in for the accelerator and its process group."""

import pytest
import torch

from mhc.parallel.sharding import default_device_type


@pytest.mark.parametrize(
    ("accelerator", "backends", "expected"),
    [
        (None, "cpu:gloo", "cpu"),
        ("cuda", "cuda:nccl", "cuda"),
        ("cuda", "cpu:gloo,cuda:nccl", "cuda"),
        ("cuda", "cpu:gloo,cuda:gloo", "cpu"),
        ("mps", "cpu:gloo,cuda:gloo", "cpu"),
    ],
)
@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_a_model_goes_to_the_device_that_the_process_group_serves(
    monkeypatch, built_on, accelerator, backends, expected
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator and torch.device(accelerator))
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: backends)
    assert default_device_type(torch.nn.Linear(2, 2, device=built_on)) == expected
