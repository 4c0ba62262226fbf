"""The stand-ins are worth something only if they refuse what the device would."""

import subprocess
import sys

import pytest
import torch

from mhc.backends import choice
from tests.backends.npu import host, wheel

X, IDS = torch.ones(3, 8), torch.tensor([[0], [1], [0]], dtype=torch.int32)


def post(n=4, dim=512, dtype=torch.bfloat16):
    x = torch.ones(2, n, dim, dtype=dtype)
    return torch.ops.npu.npu_mhc_post(x, torch.ones(2, n, n), x[:, 0], torch.ones(2, n))


def grouped(ends, **options):
    return torch.ops.npu.npu_grouped_matmul([X], [torch.ones(2, 8, 4)], group_list=ends, split_item=2, **options)


@pytest.mark.parametrize(
    ("chip", "action", "why"),
    [
        ("a2", post, "has no kernel"),
        ("950", lambda: post(dtype=torch.float32), "x must be one of"),
        ("950", lambda: post(n=3), "n must be"),
        ("950", lambda: post(dim=256), "D must be"),
        ("950", lambda: torch.ops.npu.npu_mhc_sinkhorn(torch.ones(1, 4, 4), iters=3), "Unknown keyword|expected at"),
        ("950", lambda: torch.ops.npu.npu_mhc_sinkhorn(torch.ones(0, 4, 4)), "must not be empty"),
        ("a2", lambda: torch.ops.npu.npu_moe_init_routing_quant(X, IDS.long()), "expert_idx must be one of"),
        ("a2", lambda: torch.ops.npu.npu_moe_init_routing_quant(X, IDS - 1), "ids must be"),
        ("a2", lambda: torch.ops.npu.npu_moe_init_routing_v2(X, IDS, expert_num=2), "active_expert_range"),
        ("a2", lambda: torch.ops.npu.npu_moe_token_unpermute(X, IDS[:, 0], torch.ones(3, 1)), "permutation"),
        ("a2", lambda: grouped(torch.tensor([1, 3])), "group_type"),
        ("a2", lambda: grouped(torch.tensor([1, 2]), group_type=0), "cover every row"),
    ],
)
def test_calls_outside_the_contract_are_refused(chip, action, why):
    with host.simulated(chip), pytest.raises(RuntimeError, match=why):
        action()


def test_uninitialised_results_are_garbage():
    with host.simulated("a2"):
        rows, dest, counts, scales = torch.ops.npu.npu_moe_init_routing_v2(
            X, IDS, expert_num=2, active_expert_range=[0, 1]
        )
    assert dest.tolist() == [0, -1, 1]
    assert rows.isnan().all(1).tolist() == [False, False, True]
    assert counts.item() > 3
    assert scales.isnan().all()


def test_the_process_is_left_as_it_was():
    before = dict(choice.BY_DEVICE), dict(choice._faults)
    with host.simulated("950"):
        post()
    assert (choice.BY_DEVICE, choice._faults) == before
    assert not hasattr(torch.ops.npu, "npu_mhc_post")
    assert "torch_npu" not in sys.modules


def test_a_wheel_that_cannot_be_fetched_fails_the_tests(tmp_path, monkeypatch):
    monkeypatch.setattr(wheel, "CACHE", tmp_path / "wheel")
    monkeypatch.setattr(wheel, "_fetch", wheel._fetch.__wrapped__)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 1, "", "no route"))
    with pytest.raises(pytest.fail.Exception, match=r"(?s)Ascend tests did not run.*no route"):
        wheel.read(wheel.SCHEMAS)
    assert not wheel.CACHE.exists()
