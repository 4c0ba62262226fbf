"""Settings under which a router could go wrong in silence."""

import pytest
import torch

import mhc
from mhc.errors import UsageError
from tests.compare import assert_near


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_top_1_weighs_its_expert_by_1_and_gives_the_router_the_gradient_of_the_log_score(score):
    moe = mhc.MoE(16, 8, 4, 1, score=score).double()
    x, upstream = torch.randn(2, 9, 16, dtype=torch.float64)
    out = moe(x)
    (out * upstream).sum().backward()
    scores = mhc.reference.SCORES[score](x @ moe.router.weight.T)
    best, chosen = scores.max(-1, keepdim=True)
    plain = mhc.reference.experts(x, chosen, torch.ones_like(best), *moe.experts.parameters()).detach()
    assert torch.equal(moe.router.route(x).weights, torch.ones_like(best))
    assert_near(out, plain, 1e-12)
    (want,) = torch.autograd.grad((best.log() * plain * upstream).sum(), moe.router.weight)
    assert_near(moe.router.weight.grad, want, 1e-9)
    formula = mhc.reference.moe(x, moe.router.weight, moe.router.bias, *moe.experts.parameters(), 1, score=score)
    assert_near(torch.autograd.grad((formula * upstream).sum(), moe.router.weight)[0], want, 1e-9)


def test_the_task_alone_teaches_a_top_1_router_which_expert_is_right():
    torch.manual_seed(0)
    moe, x = mhc.MoE(8, 8, 2, 1, losses=None, balancer=None), torch.randn(512, 8)
    right = (x[:, :1] > 0).long()
    target = moe(x, expert_idx=right).detach()
    optimizer = torch.optim.Adam(moe.router.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        (moe(x) - target).square().mean().backward()
        optimizer.step()
    assert (moe.router.route(x).chosen == right).float().mean() > 0.9


def test_a_single_hashed_choice_gives_the_router_nothing_to_learn():
    router, x = mhc.nn.Router(16, 4, 1, select=mhc.nn.HashTable(9)).double(), torch.randn(9, 16).double()
    routing = router(x, token_ids=torch.arange(9))
    formula = mhc.reference.route(x, router.weight, router.bias, 1, expert_idx=routing.chosen, hashed=True)[1]
    for weights in (routing.weights, formula):
        assert torch.autograd.grad(weights.sum(), router.weight)[0].abs().max() < 1e-12


@pytest.mark.parametrize("asked", [False, True])
def test_a_frozen_routers_bias_stays_unless_asked(asked):
    moe = mhc.MoE(16, 8, 4, 2)
    moe.router.requires_grad_(False)
    moe(torch.randn(9, 16))
    mhc.update_balance(moe, frozen=asked)
    assert moe.router.bias.ne(0).any() == asked
    assert not moe.router.load.any()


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


@pytest.mark.parametrize("assign", [False, True])
def test_loading_a_bf16_state_dict_keeps_what_must_be_fp32(assign):
    def make():
        return torch.nn.Sequential(mhc.HyperConnection(8, mhc.MoE(8, 4, 4, 2)), mhc.ReduceStreams(8, 4, True))

    saved = {name: torch.randn(tensor.shape).bfloat16() for name, tensor in make().state_dict().items()}
    with torch.device("meta" if assign else "cpu"):
        model = make().bfloat16()
    model.load_state_dict(saved, assign=assign)
    for name, tensor in model.state_dict().items():
        narrow = "experts" in name or name.endswith("router.weight")
        assert tensor.dtype == (torch.bfloat16 if narrow else torch.float32), name
        assert torch.equal(tensor, saved[name])
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_bias_that_was_replaced_by_a_bf16_one_still_moves():
    router = mhc.nn.Router(16, 4, 2)
    router.bias = torch.ones(4, dtype=torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="rounded"):
        router(torch.randn(16).expand(9, 16))
    mhc.update_balance(router)
    assert (router.bias - 1).abs().tolist() == pytest.approx([1e-3] * 4, rel=1e-3)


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
