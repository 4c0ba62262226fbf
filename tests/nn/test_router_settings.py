"""Settings under which a router could go wrong in silence."""

import warnings

import pytest
import torch

import mhc
from mhc.errors import UsageError
from tests.compare import assert_near


def test_top_1_with_renormalize_warns():
    with pytest.warns(UserWarning, match="renormalize=False"):
        mhc.MoE(16, 8, 4, 1)
    with warnings.catch_warnings(action="error"):
        mhc.MoE(16, 8, 4, 1, renormalize=False)


@pytest.mark.parametrize("asked", [False, True])
def test_a_frozen_routers_bias_stays_unless_asked(asked):
    moe = mhc.MoE(16, 8, 4, 2)
    moe.router.requires_grad_(False)
    moe(torch.randn(9, 16))
    mhc.update_balance(moe, frozen=asked)
    assert moe.router.bias.ne(0).any() == asked
    assert moe.router.load is None


@pytest.mark.parametrize("asked", [False, True])
def test_evaluation_drops_no_token_unless_asked(asked):
    moe = mhc.MoE(16, 8, 4, 2, capacity_factor=1.25, drop_in_eval=asked).eval()
    out = moe(torch.randn(1, 1, 16).expand(4, 1, 16))
    assert torch.allclose(out, out[0]) != asked


def test_an_unknown_keyword_is_the_layers_mistake():
    with pytest.raises(UsageError, match=r"MoE has no keyword 'activation'.*capacity_factor.*experts="):
        mhc.MoE(16, 8, 4, 2, activation="gelu")


@pytest.mark.parametrize("balancer", ["quantile", "loss-free"])
def test_a_default_dtype_of_bf16_changes_no_capacity_and_no_step(balancer):
    x, results = torch.randn(3001, 16).bfloat16() + 1, []
    router = mhc.nn.Router(16, 4, 2, capacity_factor=1, balancer=balancer)
    for dtype in (torch.float32, torch.bfloat16):
        torch.set_default_dtype(dtype)
        try:
            routing = router(x)
            assert mhc.aux_loss(router).dtype == mhc.aux_loss(router).dtype == torch.float32
            mhc.update_balance(router)
        finally:
            torch.set_default_dtype(torch.float32)
        assert routing.expert_idx.flatten().add(1).bincount()[1:].max() == 1501
        results.append(router.bias.clone())
        router.bias.zero_()
    assert torch.equal(*results)


@pytest.mark.parametrize("make", [lambda: mhc.HyperConnection(8, torch.sin), lambda: mhc.ReduceStreams(8, 4, True)])
def test_rounded_parameters_are_reported(make):
    """As under `fully_shard` with a bf16 `param_dtype`, which does not go through `.to()`."""
    layer = make()
    rounded = {name: weight.bfloat16() for name, weight in layer.named_parameters()}
    with pytest.warns(RuntimeWarning, match="rounded to torch.bfloat16.*ignored_params"):
        torch.func.functional_call(layer, rounded, torch.randn(3, 4, 8).bfloat16())


def test_a_replayed_routing_keeps_its_choices_and_takes_todays_weights(on_cpu):
    moe, x = mhc.MoE(16, 8, 4, 2), torch.randn(2, 5, 16)
    recorded = moe.router(x).chosen
    assert torch.equal(moe(x, expert_idx=recorded), moe(x))
    torch.nn.init.normal_(moe.router.weight)
    assert not torch.equal(moe.router(x).chosen, recorded)
    got = moe(x, expert_idx=recorded.view(2, 5, 2).int())
    router = moe.router.weight, moe.router.bias
    want = mhc.reference.moe(x, *router, *moe.experts.parameters(), 2, expert_idx=recorded)
    assert_near(*([out, *torch.autograd.grad(out.square().sum(), list(moe.parameters()))] for out in (got, want)))


def test_a_replayed_routing_may_have_masked_tokens():
    moe, x, mask = mhc.MoE(16, 8, 4, 2), torch.randn(5, 16), torch.arange(5) < 3
    assert torch.equal(moe(x, mask, expert_idx=moe.router(x, mask).chosen), moe(x, mask))


@pytest.mark.parametrize(
    ("ids", "names"),
    [
        (torch.full((5, 2), 4), "holds 4.*0 to 3, or -1"),
        (torch.zeros(5, 3).long(), r"\[5, 2\]"),
        (torch.zeros(5, 2), "int"),
    ],
)
def test_a_wrong_replay_is_refused(ids, names):
    with pytest.raises(UsageError, match=f"expert_idx.*{names}"):
        mhc.MoE(16, 8, 4, 2)(torch.randn(5, 16), expert_idx=ids)
