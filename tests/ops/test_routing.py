import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc import ops
from mhc.errors import UsageError
from tests.compare import assert_near, forward_backward
from tests.contract.backend import Backend
from tests.dispatching import MODES, check_dispatch, quantiser


@pytest.mark.parametrize("name", ["portable", "cpu"])
@settings(max_examples=80)
@given(
    tokens=st.integers(0, 40),
    dim=st.integers(1, 70),
    k=st.integers(1, 5),
    experts=st.integers(1, 9),
    mode=st.sampled_from(MODES),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    capacity=st.none() | st.integers(1, 9),
    data=st.data(),
)
def test_dispatch_at_generated_sizes(name, tokens, dim, k, experts, mode, dtype, capacity, data):
    start = data.draw(st.integers(0, experts - 1))
    end = data.draw(st.integers(start + 1, experts))
    x, expert_idx = torch.randn(tokens, dim).to(dtype), torch.randint(-1, experts, (tokens, k))
    options = {"expert_range": (start, end), "capacity": capacity, **quantiser(mode, dim, end - start)}
    check_dispatch(Backend(name, "cpu", set(), lambda call: False), x, expert_idx, experts, **options)


@pytest.mark.parametrize("mode", MODES)
def test_dequantising_undoes_smoothing_and_offset(on_cpu, mode):
    x, expert_idx = torch.rand(9, 33) - 0.5, torch.randint(4, (9, 2))

    def round_trip(x):
        sent = ops.dispatch(x, expert_idx, 4, dequantize=True, **quantiser(mode, 33, 4))
        return ops.combine(sent.rows, sent.dest, torch.full((9, 2), 0.5))

    (out, grad), (_, upstream) = forward_backward(round_trip, x), forward_backward(torch.clone, x)
    assert_near(out, x, 0.04)
    assert torch.equal(grad, upstream)


X, IDS = torch.ones(3, 4), torch.tensor([[0, 1], [1, 2], [2, 0]])


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda: ops.dispatch(X, IDS, 2), "expert_idx holds 2.*0 to 1"),
        (lambda: ops.dispatch(X, IDS - 2, 3), "expert_idx holds -2"),
        (lambda: ops.dispatch(X, IDS + 2**32, 3), "expert_idx holds 4294967298"),
        (lambda: ops.dispatch(X, IDS.float(), 3), "int32 or int64"),
        (lambda: ops.dispatch(X, IDS[:2], 3), r"expert_idx must have shape \[3, 2\]"),
        (lambda: ops.dispatch(X[None], IDS, 3), "tokens, dim"),
        (lambda: ops.dispatch(X, IDS, 3, quant="int4"), "quant.*int4"),
        (lambda: ops.dispatch(X, IDS, 3, quant="int8-static"), "scale and offset"),
        (lambda: ops.dispatch(X, IDS, 3, quant="int8", scale=torch.ones(2, 4)), r"scale.*\[3, 4\]"),
        (lambda: ops.dispatch(X, IDS, 3, scale=torch.ones(1, 4)), "give quant"),
        (lambda: ops.dispatch(X, IDS, 3, expert_range=(2, 4)), "expert_range"),
        (lambda: ops.dispatch(X, IDS, 3, capacity=-1), "capacity"),
        (lambda: ops.combine(X.char(), IDS, IDS.float()), "dequantise"),
        (lambda: ops.combine(X, IDS + 1, IDS.float()), "dest holds 3"),
        (lambda: ops.combine(X, IDS.flatten()[:5], IDS.float()), "dest must have shape"),
        (lambda: ops.grouped_linear(X, torch.ones(2, 5, 4), torch.tensor([2, 2])), "at most the 3 rows"),
        (lambda: ops.sinkhorn(X), "square"),
    ],
)
def test_mistakes_are_named(call, names):
    with pytest.raises(UsageError, match=names):
        call()


@pytest.mark.parametrize("far", [2**32, -(2**32)])
def test_int64_values_do_not_wrap_into_range(on_cpu, far):
    ids, weight = IDS + far, torch.ones(3, 4, 4)
    assert not ops.dispatch(X, ids, 3, check_ids=False).counts.any()
    assert not ops.routed_swiglu(X, ids, torch.ones(3, 2), weight, torch.ones(3, 4, 2)).any()
    with pytest.raises(UsageError, match="dest holds"):
        ops.combine(X, torch.arange(3) + far, torch.ones(3, 1))
    with pytest.raises(UsageError, match="counts"):
        ops.grouped_linear(X, weight, torch.tensor([1 + far, 1, 1]))


def test_rows_with_no_experts_give_zeros():
    out = ops.grouped_linear(X, torch.ones(0, 5, 4), torch.zeros(0, dtype=torch.int64))
    assert torch.equal(out, torch.zeros(3, 5))
