"""Within `cached_weights` a weight is quantised once, and outside it nothing made from a weight outlives a call."""

import weakref
from unittest.mock import patch

import pytest
import torch

import mhc
from mhc import backends
from tests.compare import forward_backward

EDITS = {
    "fused optimiser": lambda weight: torch.optim.AdamW([weight], 0.1, fused=True).step(),
    "data": lambda weight: weight.data[2, -1, -1].add_(9),
    "numpy": lambda weight: weight.detach().numpy()[0].fill(1),
}


def layer():
    return mhc.MoE(24, 10, 4, 4, quant="int8", expert_quant="int8")


@pytest.fixture
def quantising(on_cpu):
    backend = getattr(backends, on_cpu)
    forward_backward(layer(), torch.randn(9, 24))  # The first use checks the kernel, on weights of its own.
    with patch.object(backend, "quantize_weight", wraps=backend.quantize_weight) as calls:
        yield calls


@pytest.mark.parametrize("autocast", [False, True])
def test_each_weight_is_quantised_once_each_way_round_with_the_same_result(quantising, autocast):
    moe, other, x = layer(), layer(), torch.randn(9, 24)
    with torch.autocast("cpu", enabled=autocast):
        want = forward_backward(moe, x)
        quantising.reset_mock()
        with mhc.cached_weights(moe):
            with mhc.cached_weights(moe):
                forward_backward(moe, x)
            got = forward_backward(moe, x)
            assert quantising.call_count == 4
            forward_backward(other, x), forward_backward(other, x)  # Nothing was promised of this one.
            assert quantising.call_count == 12
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_the_block_is_seen(on_cpu, edit):
    moe, fresh, x = layer(), layer(), torch.randn(9, 24)
    with mhc.cached_weights(moe):
        before = moe(x)
    moe.experts.down.grad = torch.ones_like(moe.experts.down)
    EDITS[edit](moe.experts.down)
    fresh.load_state_dict(moe.state_dict())
    assert torch.equal(moe(x), fresh(x))
    assert not torch.equal(moe(x), before)


def test_the_copies_are_freed_when_the_block_ends_on_an_error(on_cpu):
    backend, moe, made = getattr(backends, on_cpu), layer(), []
    quantize = backend.quantize_weight

    def watched(*arguments):
        result = quantize(*arguments)
        made.append(weakref.ref(result[0]))
        return result

    def fail():
        with mhc.cached_weights(moe), torch.no_grad():
            moe(torch.randn(9, 24))
            assert made[-1]() is not None
            raise KeyError

    with patch.object(backend, "quantize_weight", watched), pytest.raises(KeyError):
        fail()
    assert made[-1]() is None
