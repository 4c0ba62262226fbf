import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mhc
from mhc.errors import UsageError
from mhc.nn import BalanceLoss, Router, ZLoss
from tests.compare import assert_near


def transparent(experts, top_k, **options):
    """A router whose input is its logits."""
    router = Router(experts, experts, top_k, **options)
    nn.init.eye_(router.weight)
    return router


def logits(*probabilities):
    return torch.tensor(probabilities).log()


def loss_of(router, x):
    router(x)
    return mhc.aux_loss(router).item()


@pytest.mark.parametrize("select", ["top-k", {"name": "groups", "groups": 4, "keep": 2}], ids=str)
@pytest.mark.parametrize("experts", [8, 64])
def test_ties_go_to_the_lower_expert(select, experts):
    assert transparent(experts, 2, select=select)(torch.zeros(70, experts)).expert_idx.tolist() == [[0, 1]] * 70


def test_the_bias_chooses_but_does_not_weigh():
    router = transparent(3, 1, renormalize=False)
    router.bias[2] = 0.45
    routing = router(logits([0.5, 0.4, 0.1]))
    assert (routing.expert_idx.item(), routing.weights.item()) == (2, pytest.approx(0.1))


@pytest.mark.parametrize("scope", ["sequence", "micro-batch", "global"])
def test_balance_loss_of_known_probabilities(scope):
    assert loss_of(transparent(2, 1, losses=BalanceLoss(1.0, scope)), logits(*[[0.9, 0.1]] * 6)) == pytest.approx(1.8)


def test_default_loss_and_that_reading_clears_it():
    router = transparent(2, 1)
    router(logits([0.6, 0.4]))  # Only the latest forward counts.
    assert loss_of(router, logits([0.9, 0.1])) == pytest.approx(1.8e-3)
    assert mhc.aux_loss(router) == 0
    assert mhc.aux_loss(nn.Identity()) == 0


def test_scopes_differ_in_what_they_pool():
    first, second = logits([0.9, 0.1]), logits([0.1, 0.9])
    by_scope = {
        scope: transparent(2, 1, losses=BalanceLoss(1.0, scope)) for scope in ("sequence", "micro-batch", "global")
    }
    assert loss_of(by_scope["sequence"], torch.stack([first, second])) == pytest.approx(1.8)
    assert loss_of(by_scope["micro-batch"], torch.stack([first, second])) == pytest.approx(1.0)
    assert [loss_of(by_scope["global"], x) for x in (first, second)] == pytest.approx([1.8, 1.0])
    mhc.update_balance(by_scope["global"])
    assert loss_of(by_scope["global"], second) == pytest.approx(1.8)


def test_layers_are_not_pooled():
    layers = nn.ModuleList(transparent(2, 1, losses=BalanceLoss(1.0)) for _ in range(2))
    for layer, collapsed in zip(layers, 40 * torch.eye(2), strict=True):
        layer(collapsed.expand(5, 2))
    assert mhc.aux_loss(layers).item() == pytest.approx(4.0)


def test_losses_add_up():
    x = logits([0.9, 0.1]) + 3
    assert loss_of(transparent(2, 1, losses=[BalanceLoss(0.5), ZLoss(2.0)]), x) == pytest.approx(0.5 * 1.8 + 2 * 3**2)


@pytest.mark.parametrize("scope", ["sequence", "micro-batch", "global"])
def test_accumulated_copies_give_one_micro_batchs_gradient(scope):
    once, x = Router(8, 4, 2, losses=BalanceLoss(scope=scope)), torch.randn(3, 5, 8)
    accumulated = copy.deepcopy(once)
    for router, copies in [(once, 1), (accumulated, 4)]:
        for _ in range(copies):
            router(x)
            (mhc.aux_loss(router) / copies).backward()
    assert_near(accumulated.weight.grad, once.weight.grad, 1e-5)


def test_checkpointing_counts_once_and_keeps_the_losss_gradient():
    plain, x = mhc.MoE(8, 4, 4, 2), torch.randn(8, 8, requires_grad=True)
    checkpointed = copy.deepcopy(plain)
    plain(x)
    mhc.aux_loss(plain).backward()
    out = checkpoint(checkpointed, x, use_reentrant=False)
    (0 * out.sum() + mhc.aux_loss(checkpointed)).backward()
    assert plain.router.weight.grad.ne(0).any()
    assert_near(checkpointed.router.weight.grad, plain.router.weight.grad, 1e-6)
    assert mhc.aux_loss(checkpointed) == 0
    assert checkpointed.router.load.sum() == 16
    for _ in range(2):
        mhc.update_balance(checkpointed)
    assert checkpointed.router.bias.abs().max().item() == pytest.approx(1e-3)


def test_reentrant_checkpointing_cannot_give_the_loss():
    moe = mhc.MoE(8, 4, 4, 2)
    checkpoint(moe, torch.randn(8, 8, requires_grad=True), use_reentrant=True).sum().backward()
    assert moe.router.load.sum() == 16
    with pytest.raises(UsageError, match="use_reentrant=False"):
        mhc.aux_loss(moe)


def test_evaluation_leaves_no_trace():
    router = transparent(2, 1).eval()
    assert loss_of(router, logits([0.9, 0.1])) == 0
    mhc.update_balance(router)
    assert router.bias.tolist() == [0, 0]


def test_the_bias_keeps_moving_in_a_bf16_model():
    router, x = transparent(2, 1, losses=None), logits([0.9, 0.1]).bfloat16()
    router.bias.copy_(torch.tensor([10, 0.5]))
    router.bfloat16()
    for _ in range(1000):
        router(x)
        mhc.update_balance(router)
    assert router.bias.tolist() == pytest.approx([9, 1.5], abs=1e-3)


@pytest.mark.parametrize(("balancer", "steps"), [("loss-free", 300), ("quantile", 6)])
def test_balancers_even_out_a_skewed_load(balancer, steps):
    router, x = transparent(8, 2, score="sigmoid", balancer=balancer), torch.randn(800, 8) + torch.linspace(0, 2, 8)
    loads = []
    for _ in range(steps):
        loads.append(router(x).expert_idx.flatten().bincount(minlength=8))
        mhc.update_balance(router)
    assert loads[0].max() > 400
    assert (loads[-1] - 200).abs().max() <= 12


@pytest.mark.parametrize(("drop_by", "kept"), [("position", [0, 0, -1, 1]), ("score", [-1, 0, 0, 1])])
def test_dropping(drop_by, kept):
    router = transparent(2, 1, renormalize=False, capacity_factor=1.0, drop_by=drop_by)
    assert router(logits([0.6, 0.4], [0.9, 0.1], [0.7, 0.3], [0.2, 0.8])).expert_idx.flatten().tolist() == kept
    assert router.load.tolist() == [3, 1]  # Balancing sees the demand, not what was served.


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (7, 3), (5, 5)])
def test_a_hash_table_is_balanced(experts, top_k):
    table = Router(4, experts, top_k, select={"name": "hash", "vocab_size": 257}).table
    counts = table.flatten().bincount(minlength=experts)
    assert counts.max() - counts.min() <= 1
    assert all(len(set(row)) == top_k for row in table.tolist())
