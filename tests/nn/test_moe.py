import copy
import math
import pickle

import pytest
import torch
from torch import nn

import mhc
from benchmarks.measure import kept_bytes
from mhc.errors import UsageError
from tests import reference
from tests.compare import TOLERANCE, assert_near, forward_backward


def test_state():
    shapes = {name: list(tensor.shape) for name, tensor in mhc.MoE(8, 3, 5, 2).state_dict().items()}
    assert shapes == {
        "router.weight": [5, 8],
        "router.bias": [5],
        "experts.gate_up": [5, 6, 8],
        "experts.down": [5, 8, 3],
    }


@pytest.mark.parametrize("quant", ["none", "int8", "fp8"])
def test_sigmoid_scores_with_shared_experts(on_cpu, quant):
    moe = mhc.MoE(12, 5, 6, 2, quant=quant, score="sigmoid", shared_experts=2)

    def formula(x):
        scores, expert_idx = (x @ moe.router.weight.T).sigmoid().topk(2)
        routed = reference.experts(x, expert_idx, scores / scores.sum(-1, True), *moe.experts.parameters(), quant)
        return routed + reference.swiglu(x @ moe.shared.gate_up.T) @ moe.shared.down.T

    x = torch.randn(19, 12)
    got, want = (forward_backward(f, x, parameters=moe.parameters()) for f in (moe, formula))
    assert_near(got, want)
    assert got[1].ne(0).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(on_cpu, dtype, autocast):
    moe, x = mhc.MoE(32, 16, 6, 2, quant="int8", shared_experts=1).to(dtype).float(), torch.randn(19, 32).to(dtype)
    want = forward_backward(moe, x.float(), parameters=moe.parameters())
    moe, x = (moe, x.float()) if autocast else (moe.to(dtype), x)
    with torch.autocast("cpu", dtype, enabled=autocast):
        got = forward_backward(moe, x, parameters=moe.parameters())
        assert moe.router(x).weights.dtype == torch.float32
    assert got[0].dtype == dtype
    assert_near(got, want, TOLERANCE[dtype])


def test_autocast_rounds_the_experts_as_a_cast_would_and_keeps_no_copy(on_cpu):
    experts, x = mhc.nn.Experts(64, 32, 6), torch.randn(5, 64).bfloat16()
    expert_idx, weights = torch.randint(6, (5, 2)), torch.rand(5, 2)

    def results(layer):
        out = layer(x, expert_idx, weights)
        return [out, *torch.autograd.grad(out, list(layer.parameters()), x)]

    want = results(copy.deepcopy(experts).bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        got = results(experts)
        kept = kept_bytes(lambda: experts(x, expert_idx, weights), experts.parameters())
    assert [part.dtype for part in got] == [torch.bfloat16, torch.float32, torch.float32]
    assert torch.equal(got[0], want[0])
    assert_near(got[1:], want[1:], 2**-8)
    assert kept < experts.down.nbytes / 4


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (0, 3, 8)], ids=str)
@pytest.mark.parametrize("capacity_factor", [None, 1.0])
def test_no_tokens(on_cpu, shape, capacity_factor):
    moe = mhc.MoE(8, 4, 4, 2, quant="int8", shared_experts=1, capacity_factor=capacity_factor)
    out = moe(torch.randn(shape))
    assert out.shape == shape
    (out.sum() + mhc.aux_loss(moe)).backward()
    assert all(p.grad is not None and p.grad.eq(0).all() for p in moe.parameters())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"capacity_factor": 1.0, "shared_experts": 1, "quant": "int8"},
        {"losses": ["z", {"name": "balance", "scope": "global"}], "balancer": "quantile", "score": "sigmoid"},
    ],
    ids=["default", "capacity", "other-parts"],
)
def test_masked_tokens_reach_nothing(on_cpu, options):
    alone, real = mhc.MoE(8, 4, 4, 2, **options), torch.randn(1, 4, 8)
    padded, x, mask = copy.deepcopy(alone), torch.full((2, 8, 8), math.nan), torch.zeros(2, 8, dtype=torch.bool)
    x[1, 2:6], mask[1, 2:6] = real, True

    def run(moe, *inputs):
        out, loss = moe(*inputs), mhc.aux_loss(moe)
        return out, [loss, moe.router.load, *torch.autograd.grad(out.square().sum() + loss, list(moe.parameters()))]

    (out, got), (real_out, want) = run(padded, x, mask), run(alone, real)
    assert out[~mask].eq(0).all()
    assert_near([out[mask], *got], [real_out[0], *want], 1e-5)


def test_all_masked(on_cpu):
    moe = mhc.MoE(8, 4, 4, 2, losses=["balance", "z"])
    assert moe(torch.randn(2, 8, 8), torch.zeros(2, 8, dtype=torch.bool)).eq(0).all()
    assert mhc.aux_loss(moe) == 0
    mhc.update_balance(moe)
    assert moe.router.bias.eq(0).all()


@pytest.mark.parametrize("options", [{}, {"quant": "int8", "shared_experts": 1}, {"capacity_factor": 1.0}], ids=str)
def test_a_nan_stays_in_its_token(on_cpu, options):
    x = torch.randn(9, 8)
    x[4, 1] = math.nan
    assert mhc.MoE(8, 4, 4, 2, **options)(x).isnan().any(-1).tolist() == [token == 4 for token in range(9)]


def test_a_zero_row_under_int8(on_cpu):
    moe = mhc.MoE(8, 4, 4, 2, quant="int8")
    out, *grads = forward_backward(moe, torch.zeros(1, 8), parameters=moe.parameters())
    assert out.eq(0).all()
    assert all(grad.isfinite().all() for grad in grads)


def test_frozen_experts_pass_the_same_gradient_back(on_cpu):
    moe, x = mhc.MoE(8, 4, 4, 2), torch.randn(9, 8)
    want = forward_backward(moe, x, parameters=[moe.router.weight])
    moe.experts.requires_grad_(False)
    assert_near(forward_backward(moe, x, parameters=[moe.router.weight]), want, 0)


def test_keeps_little_for_backward(on_cpu):
    with torch.device("meta"):
        moe = mhc.MoE(512, 256, 64, 8, quant="int8")
    for tensor in moe.to_empty(device="cpu").state_dict().values():
        tensor.zero_()
    x = torch.randn(1, 16, 512, requires_grad=True)
    assert x.nbytes < kept_bytes(lambda: moe(x), moe.parameters()) <= 10.5 * x.nbytes


def test_copies_after_a_forward_pass():
    model = mhc.HyperConnection(8, mhc.MoE(8, 4, 4, 2))
    x = torch.randn(5, 4, 8)
    out = model(x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), out)
    assert mhc.aux_loss(model).requires_grad


def test_built_on_meta():
    with torch.device("meta"):
        moe = mhc.MoE(8, 4, 4, 2, quant="int8", shared_experts=1, select={"name": "hash", "vocab_size": 9})
        assert moe(torch.empty(5, 8), token_ids=torch.zeros(5, dtype=torch.int64)).shape == (5, 8)
    for tensor in moe.to_empty(device="cpu").state_dict().values():
        tensor.fill_(math.nan if tensor.is_floating_point() else -7)
    moe.reset_parameters()
    assert (moe(torch.randn(5, 8), token_ids=torch.arange(5)) + mhc.aux_loss(moe)).isfinite().all()


def test_param_groups_spare_norms_and_a_connections_start():
    model = mhc.HyperConnection(8, nn.Sequential(nn.LayerNorm([2, 8]), mhc.MoE(8, 4, 4, 2)))
    nn.init.ones_(model.weight)
    before = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(mhc.param_groups(model, 0.1)).step()
    moved = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert moved == {"weight", "branch.1.router.weight", "branch.1.experts.gate_up", "branch.1.experts.down"}


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda: mhc.MoE(8, 4, 4, 5), "top_k.*1 to 4.*5"),
        (lambda: mhc.MoE(8, 4, 4, 2, quant="int8-static"), "quant.*int8-static"),
        (lambda: mhc.MoE(8, 4, 4, 2, score="relu"), "score.*relu"),
        (lambda: mhc.MoE(8, 4, 4, 2, capacity_factor=0), "capacity_factor"),
        (lambda: mhc.MoE(8, 4, 4, 2, losses=["entropy"]), "losses.*entropy"),
        (lambda: mhc.MoE(8, 4, 4, 2, balancer={"name": "loss-free", "speed": 1}), "takes rate"),
        (lambda: mhc.MoE(8, 4, 4, 2, select=mhc.nn.GroupLimited(3, 1)), "4 experts.*3 groups"),
        (lambda: mhc.MoE(8, 4, 4, 2)(torch.randn(3, 9)), r"8\].*\[3, 9\]"),
        (lambda: mhc.MoE(8, 4, 4, 2)(torch.randn(3, 8), torch.ones(3)), "mask must be bool"),
        (lambda: mhc.MoE(8, 4, 4, 2)(torch.randn(3, 8), torch.ones(4, dtype=torch.bool)), "mask must have shape"),
        (lambda: mhc.MoE(8, 4, 4, 2)(torch.randn(3, 8).half()), "cast one, or use autocast"),
        (lambda: mhc.MoE(8, 4, 4, 2, select=mhc.nn.HashTable(9))(torch.randn(3, 8)), "token_ids"),
        (
            lambda: mhc.MoE(8, 4, 4, 2, select=mhc.nn.HashTable(9))(torch.randn(1, 8), token_ids=torch.tensor([9])),
            "0 to 8",
        ),
    ],
)
def test_mistakes_are_named(call, names):
    with pytest.raises(UsageError, match=names):
        call()
