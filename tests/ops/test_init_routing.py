import inspect

import pytest
import torch

import mhc
from mhc.errors import UsageError
from mhc.ops import moe_init_routing_quant
from tests.backends.npu import host, wheel

X = torch.tensor([[127.0, -64], [2, 254], [0, 0]])
IDS = torch.tensor([[2, 0], [0, 1], [2, 0]], dtype=torch.int32)
ONE = torch.ones(1)


def test_a_worked_example():
    rows, dest, counts, before, scales = moe_init_routing_quant(X, IDS, expert_num=4, expert_tokens_num_mode=1)
    assert rows.tolist() == [[127, -64], [1, 127], [0, 0], [1, 127], [127, -64], [0, 0]]
    assert (dest.tolist(), counts.tolist(), before) == ([4, 0, 1, 3, 5, 2], [3, 4, 6, 6], None)
    assert scales.tolist() == [1, 2, 0, 2, 1, 0]


def test_a_worked_example_with_a_capacity_and_static_codes():
    options = {"drop_pad_mode": 1, "expert_capacity": 2, "expert_tokens_before_capacity_flag": True}
    rows, dest, counts, before, scales = moe_init_routing_quant(
        X, IDS, scale=ONE, offset=ONE / 2, quant_mode=0, expert_num=3, **options
    )
    assert rows.tolist() == [[[127, -64], [2, 127]], [[2, 127], [0, 0]], [[127, -64], [0, 0]]]
    assert (dest.tolist(), counts, before.tolist(), scales) == ([4, 0, 1, 2, 5, -1], None, [3, 1, 2], None)


def test_the_arguments_and_defaults_are_torch_npus():
    schema = torch._C.parse_schema(wheel.schemas()["npu_moe_init_routing_quant"])
    ours = inspect.signature(moe_init_routing_quant).parameters.values()
    assert [(p.name, p.kind == p.KEYWORD_ONLY, None if p.default is p.empty else p.default) for p in ours] == [
        (argument.name, argument.kwarg_only, argument.default_value) for argument in schema.arguments
    ]


@pytest.mark.parametrize(
    "mode",
    [
        {},  # Of 1,040 rows, the default keeps 1,024.
        {"active_num": 0, "expert_tokens_num_mode": 1},
        {"active_num": 7, "expert_tokens_num_mode": 2, "expert_tokens_before_capacity_flag": True},
        {"active_num": 5000},
        {"drop_pad_mode": 1, "expert_capacity": 86, "active_num": 7, "expert_tokens_num_mode": 2},
        {"drop_pad_mode": 1, "expert_capacity": 1, "expert_tokens_before_capacity_flag": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("dtype", "quantiser"),
    [
        (torch.bfloat16, {}),
        (torch.float32, {"scale": torch.linspace(0.5, 2, 10)[None]}),
        (torch.float16, {"scale": torch.linspace(0.5, 2, 120).view(12, 10)}),
        (torch.float32, {"quant_mode": 0, "scale": 57.3 * ONE, "offset": -3.7 * ONE}),
    ],
    ids=["dynamic", "smoothed", "smoothed-each", "static"],
)
def test_results_equal_the_npu_stand_ins(mode, dtype, quantiser):
    x, ids = torch.randn(130, 10).to(dtype).requires_grad_(), torch.rand(130, 12).topk(8).indices.int()
    options = {"expert_num": 12, **mode, **quantiser}
    with host.simulated("a2"):
        want_rows, *want = torch.ops.npu.npu_moe_init_routing_quant(x.detach(), ids, **options)
        for backend in ("portable", "npu"):
            with mhc.use_backend(backend):
                rows, *others = moe_init_routing_quant(x, ids, **options)
            torch.testing.assert_close(others, want)
            torch.testing.assert_close(rows, want_rows, rtol=0, atol=1 if backend == "portable" else 0)  # Ties.
            assert rows.ne(want_rows).sum() <= 1 + rows.numel() // 100


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"expert_idx": IDS.long()}, "int32"),
        ({"expert_idx": IDS - 1}, "holds -1"),
        ({"expert_idx": IDS[:2]}, "expert_idx must have shape"),
        ({"expert_num": 2}, "holds 2"),
        ({"x": X.double()}, "float64"),
        ({"active_num": -1}, "active_num"),
        ({"drop_pad_mode": 2}, "drop_pad_mode"),
        ({"drop_pad_mode": 1}, "expert_capacity"),
        ({"drop_pad_mode": 1, "expert_capacity": 4}, "from 1 to 3"),
        ({"expert_tokens_num_mode": 3}, "expert_tokens_num_mode"),
        ({"quant_mode": -1}, "quant_mode"),
        ({"quant_mode": 0, "scale": ONE}, "both scale and offset"),
        ({"quant_mode": 0, "scale": ONE[None], "offset": ONE}, "scale must have shape"),
        ({"scale": torch.ones(1, 2).half()}, "fp32"),
        ({"scale": torch.ones(5, 2)}, "scale"),
    ],
)
def test_what_the_vendor_refuses_is_refused(changes, why):
    with pytest.raises(UsageError, match=why):
        moe_init_routing_quant(**{"x": X, "expert_idx": IDS} | changes)


def test_no_tokens_and_no_data():
    assert moe_init_routing_quant(X[:0], IDS[:0])[0].shape == (0, 2)
    assert moe_init_routing_quant(X.to("meta"), IDS.to("meta"), active_num=4)[0].shape == (4, 2)


def test_it_compiles_into_one_graph():
    compiled = torch.compile(moe_init_routing_quant, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(X, IDS, active_num=4), moe_init_routing_quant(X, IDS, active_num=4))
