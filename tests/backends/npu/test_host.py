"""The mocks are worth something only if they refuse what the device would."""

import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

from mhc.backends import choice
from tests.backends.npu import device, host, wheel

X, IDS = torch.ones(3, 8), torch.tensor([[0], [1], [0]], dtype=torch.int32)


def post(n=4, dim=512, dtype=torch.bfloat16):
    x = torch.ones(2, n, dim, dtype=dtype)
    return torch.ops.npu.npu_mhc_post(x, torch.ones(2, n, n), x[:, 0], torch.ones(2, n))


def grouped(ends, **options):
    return torch.ops.npu.npu_grouped_matmul([X], [torch.ones(2, 8, 4)], group_list=ends, split_item=2, **options)


def quantised(dtype, result):
    scales = {"scale": [torch.ones(1, 4)], "per_token_scale": [torch.ones(3)]}
    groups = {"group_list": torch.tensor([3]), "split_item": 2, "group_type": 0}
    return torch.ops.npu.npu_grouped_matmul(
        [X.to(dtype)], [torch.ones(1, 8, 4).to(dtype)], output_dtype=result, **scales, **groups
    )


def finalize(rows):
    return torch.ops.npu.npu_moe_finalize_routing(rows, None, None, None, torch.ones(3, 1), IDS[:, 0], None, 2)


def cann_read(*shape, iters=20):
    x = torch.ones(shape, dtype=torch.bfloat16)
    return torch.ops.cann_ops_transformer.mhc_pre_sinkhorn(x, X, X, X, shape[-2], iters, 1e-6, 1e-6, True)


def rotated(*shape):
    return torch.ops.npu.npu_rotary_mul(torch.ones(shape), *torch.ones(2, 1, shape[1], 1, shape[3]))


def attended(ends, **options):
    q = torch.ones(ends[-1], 1, 2)
    return torch.ops.npu.npu_fusion_attention(q, q, q, 1, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends, **options)


def wide_read():
    x = torch.ones(1, 4, 16384, dtype=torch.bfloat16)
    return torch.ops.custom.npu_manifold_constrained_hyper_connection_pre(x, X, X, X)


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
        ("a2", lambda: torch.ops.npu.npu_moe_token_unpermute(X, IDS[:, 0], torch.ones(3, 1)), "each row at most once"),
        ("950", lambda: torch.ops.npu.npu_mhc_sinkhorn(torch.ones(65537, 4, 4), out_flag=1), "at most 65536"),
        ("a2+omni", wide_read, "at most 65535"),
        ("a2", lambda: cann_read(2, 4, 128), "x must have shape"),
        ("a2", lambda: cann_read(1, 2, 6, 128), "n must be 4"),
        ("a2", lambda: cann_read(1, 2, 4, 192), "multiple of 128"),
        ("a2", lambda: cann_read(1, 2, 4, 128, iters=19), "numIters 20"),
        ("950", lambda: cann_read(1, 2, 4, 128), "has no kernel"),
        ("a2", lambda: torch.ops.npu.npu_rms_norm(X, X[0].half()), "gamma must be one of"),
        ("a2", lambda: rotated(1000, 1, 1, 2), "under 1000"),
        ("a2", lambda: rotated(1, 1, 1, 896), "under 896"),
        ("a2", lambda: attended([0, 2]), "no leading 0"),
        ("a2", lambda: attended(list(range(1, 1026))), "at most 1024 segments"),
        ("a2", lambda: attended([2], atten_mask=torch.ones(2, 2).bool().triu(1), sparse_mode=2), "2048, 2048"),
        ("a2", lambda: finalize(X.bfloat16()), "scales must be one of"),
        ("a2", lambda: quantised(torch.float8_e4m3fn, torch.bfloat16), "x must be one of"),
        ("a2", lambda: quantised(torch.int8, torch.bfloat16), "makes no torch.bfloat16"),
        ("950", lambda: quantised(torch.int8, torch.float32), "makes no torch.float32"),
        ("a2", lambda: grouped(torch.tensor([1, 3])), "group_type"),
        ("a2", lambda: grouped(torch.tensor([1, 2]), group_type=0), "cover every row"),
    ],
)
def test_calls_outside_the_contract_are_refused(chip, action, why):
    with host.simulated(chip), pytest.raises(RuntimeError, match=why):
        action()


@host.needs_the_mock
def test_the_device_refuses_what_an_a2_would(tmp_path):
    mixed = "both the NPU and the CPU"
    refused = {
        "reset before the start": "did you call init?",
        "a third device": "no NPU 2",
        "add a host tensor": mixed,
        "add into a host scalar": mixed,
        "stack with a host scalar": mixed,
        "index a host tensor": mixed,
        "a host generator": "generator",
        "fp64": "no fp64",
        "cast to fp8": "cannot cast",
        "cast from fp8": "cannot cast",
        "leave a loss scale to fused AdamW": "would ignore grad_scale",
        "an op without a kernel": "no kernel",
        "reduce a host tensor": "device type cpu",
        "send a host tensor": mixed,
        "reduce a strided tensor": "contiguous",
        "reduce uint32": "cannot reduce",
    }
    slow = ["sort integers", "sum up bools", "sum up int32 into int64", "scatter int64", "count in int64", "fill int64"]
    refused |= dict.fromkeys([*slow, "divide int64", "search", "a running maximum", "find runs"], "auxiliary CPU")
    outcomes = json.loads(device.run(tmp_path, "a2", "-m", "tests.backends.npu.refusals"))
    assert {name for name, error in outcomes.items() if error} == refused.keys(), outcomes
    for name, why in refused.items():
        assert why in outcomes[name]


@pytest.mark.parametrize(("level", "survives"), [("1", True), ("2", False)])
def test_a_refusal_ends_the_task_queue_at_level_2(monkeypatch, level, survives):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", level)
    with host.simulated("950"):
        with pytest.raises(RuntimeError, match="n must be"):
            post(n=3)
        with nullcontext() if survives else pytest.raises(RuntimeError, match="the task queue has ended"):
            post()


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
    assert not any(wheel.CACHE.iterdir())
