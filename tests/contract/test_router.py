"""The router, on every back end that has it, against `mhc.reference` in float64."""

import math

import pytest
import torch

from mhc import reference
from mhc.backends import choice
from mhc.backends.interface import Gating
from mhc.nn import BalanceLoss, GroupLimited, Router, TopK, ZLoss
from tests.compare import assert_near
from tests.contract.backend import hosted


@pytest.fixture(scope="module", params=["portable", "cpu", "triton"])
def backend(request):
    with hosted(request.param) as backend:
        yield backend


def formula(x, weight, bias, mask, k, score, scope, groups, **options):
    """The chosen experts, the weights, the scores, and twice the balance loss plus a tenth of the z loss."""
    chosen, weights, scores = reference.route(x, weight, bias, k, score, groups=groups[0], keep=groups[1], **options)
    rows = zip(scores, chosen, mask, strict=True) if scope == "sequence" else [(scores, chosen, mask)]
    balance = torch.stack([reference.balance_loss(s[real], ids[real]) for s, ids, real in rows if real.any()]).mean()
    loss = 2 * balance + 0.1 * (x @ weight.T)[mask].logsumexp(-1).square().mean()
    return chosen.where(mask[..., None], -1), (weights * mask[..., None]).flatten(0, 1), scores.flatten(0, 1), loss


def with_gradients(outputs, inputs):
    generator = torch.Generator().manual_seed(0)
    weights, scores, loss = (out.cpu() for out in outputs)
    total = 50 * loss + sum((out * torch.randn(out.shape, generator=generator)).sum() for out in (weights, scores))
    return [weights, scores, loss, *(grad.cpu() for grad in torch.autograd.grad(total, inputs))]


@pytest.mark.parametrize(
    ("experts", "k", "score", "scope", "groups", "options"),
    [
        (128, 8, "softmax", "sequence", (1, 1), {}),
        (24, 3, "sigmoid", "micro-batch", (4, 2), {"routed_scale": 2.5}),
        (5, 1, "sqrt-softplus", "sequence", (1, 1), {}),
        (6, 2, "softmax", "global", (6, 3), {"renormalize": False}),
        (3, 3, "sigmoid", "sequence", (1, 1), {}),
    ],
    ids=str,
)
def test_outputs_and_gradients(backend, experts, k, score, scope, groups, options):
    select, losses = GroupLimited(*groups) if groups[0] > 1 else TopK(), [BalanceLoss(2, scope), ZLoss(0.1)]
    router = Router(16, experts, k, score=score, select=select, losses=losses, **options)
    torch.nn.init.normal_(router.weight, std=0.5)
    router.bias.normal_(std=0.05)
    x, mask = torch.randn(3, 70, 16, requires_grad=True), torch.arange(70) < torch.tensor([[70], [0], [11]])
    wide = [tensor.detach().double().requires_grad_() for tensor in (x, router.weight)]
    chosen, *want = formula(*wide, router.bias.double(), mask, k, score, scope, groups, **options)
    with backend.running("route"):
        routing = router.to(backend.device)(x.to(backend.device), mask.to(backend.device))
        got = with_gradients([routing.weights, routing.scores, routing.loss], [x, router.weight])
    assert torch.equal(routing.chosen.cpu(), chosen.flatten(0, 1))
    assert torch.equal(routing.counts.cpu(), chosen[mask].flatten().bincount(minlength=experts))
    assert_near(got, with_gradients(want, wide), 1e-5)


def test_the_loss_of_many_short_sequences(backend):
    router, x = Router(8, 200, 2, losses=BalanceLoss(1.0)), 20 * torch.randn(19, 2, 8)
    chosen, _, scores = reference.route(x.double(), router.weight.double(), router.bias, 2)
    with backend.running("route"):
        loss = router.to(backend.device)(x.to(backend.device)).loss
    assert_near(loss.cpu(), sum(map(reference.balance_loss, scores, chosen)) / 19, 1e-5)


@pytest.mark.parametrize("groups", [(1, 1), (3, 2), (18, 12)], ids=str)
def test_ties_and_numbers_that_are_not_finite_order_as_in_a_stable_sort(backend, groups):
    values = torch.tensor([0.0, -0.0, 1, -1, 1e-30, -1e-30, math.inf, -math.inf, math.nan, -math.nan])
    scores = torch.cat([values[torch.randint(10, (30, 18))], values[torch.randint(6, (30, 18))]])
    inputs = (t.to(backend.device) for t in (scores, torch.zeros(18), torch.ones(1, 60, dtype=torch.bool)))
    chosen = choice.module(backend.name).route(*inputs, None, Gating(12, "identity", *groups))[3]
    assert torch.equal(chosen.cpu(), reference.select(scores, 12, *groups))


@pytest.mark.parametrize("score", reference.SCORES)
def test_a_nan_stays_in_its_token_and_extreme_logits_have_finite_gradients(backend, score):
    logits = torch.tensor([[math.nan, 0, 0], [-200, -200, -200], [200, -200, 0], [-30, -20, -25]], requires_grad=True)
    router = Router(3, 3, 2, score=score).to(backend.device)
    router._logits = lambda x: x  # A matmul would spread the NaN along its row.
    with backend.running("route"):
        routing = router(logits.to(backend.device))
        (routing.weights[:, 0].sum() + routing.loss).backward()
    assert routing.weights[0].isnan().all()
    assert routing.loss.isnan()
    assert logits.grad[1:].isfinite().all()
    assert_near(routing.weights[2:].cpu(), reference.route(logits[2:].double(), torch.eye(3).double(), 0, 2, score)[1])


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (0,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_tokens(backend, shape, dtype):
    router = Router(8, 4, 2, losses=["balance", "z"]).to(backend.device)
    with backend.running("route"):
        routing = router(torch.empty(*shape, 8, dtype=dtype, device=backend.device))
        routing.loss.backward()
    assert (routing.loss.item(), routing.counts.tolist(), router.weight.grad.any().item()) == (0, [0] * 4, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bf16_tokens_are_projected_as_precisely_as_fp32_ones_and_are_not_copied(backend, dtype, monkeypatch):
    if backend.name == "triton":
        monkeypatch.setattr("mhc.backends.triton.router_matmul.DEPTH", 32)
    router, saved = Router(72, 5, 2).to(backend.device, dtype), []
    x, grad = torch.randn(70, 72).to(backend.device, torch.bfloat16).requires_grad_(), torch.randn(70, 5)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with backend.running("route", "wide_matmul"), hooks:
        logits = router(x).logits
        logits.backward(grad.to(backend.device))
    assert [t.dtype for t in saved if t.shape == x.shape] == [torch.bfloat16]
    wide_x, weight = x.cpu().double(), router.weight.cpu().double()
    assert_near(logits.cpu(), wide_x @ weight.T, 5e-7)
    assert_near(x.grad.cpu(), grad.double() @ weight, 4e-3)
    assert_near(router.weight.grad.cpu(), grad.double().T @ wide_x, 5e-7 if dtype == torch.float32 else 4e-3)
