import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mhc
from mhc.errors import UsageError
from mhc.integrations import from_liger, from_transformers, to_liger, to_transformers
from tests.integrations import tiny


def connection(spread=0.5, branch=None, dim=8, streams=3, **settings):
    """A connection whose logits have about this standard deviation."""
    built = mhc.HyperConnection(dim, branch, streams=streams, **settings).double()
    with torch.no_grad():
        built.weight.normal_(std=0.7 * spread / (streams * dim) ** 0.5)
        built.bias.normal_(std=0.7 * spread)
        built.scale.copy_(torch.tensor([0.8, 1.2, 1.0]))
    return built


def liger_coefficients(state, x, iters=20, eps=1e-6):
    """Liger's pre, post and h_res, with `pre_eps` = eps. It mixes as `h_res @ x`."""
    n, v = x.shape[-2], x.flatten(-2)
    z = (v @ state["phi"] / (v.square().mean(-1, keepdim=True) + 1e-6).sqrt()).split([n, n, n * n], -1)
    b = state["b"].split([n, n, n * n])
    pre, post, res = (z[i] * state[f"alpha_{name}"] + b[i] for i, name in enumerate(("pre", "post", "res")))
    res = res.unflatten(-1, (n, n)).softmax(-1) + eps
    for axis in [-2, *[-1, -2] * (iters - 1)]:
        res = res / (res.sum(axis, keepdim=True) + eps)
    return pre.sigmoid() + eps, 2 * post.sigmoid(), res


def test_transformers_both_ways():
    theirs, x = tiny.model("deepseek_v4").model.layers[0].attn_hc, torch.randn(2, 5, 4, tiny.DIM)

    def agree(ours):
        pre, post, res = ours.coefficients(x)
        assert_close((post, res, (pre[..., None] * x).sum(-2)), theirs(x))

    ours = connection(dim=tiny.DIM, streams=4).float()
    theirs.load_state_dict(to_transformers(ours))
    agree(ours)
    ours.load_state_dict(from_transformers(tiny.disturb(nn.ModuleDict({"attn_hc": theirs}))["attn_hc"]))
    agree(ours)


def test_liger_computes_the_same():
    ours, x = connection(branch=torch.sin), torch.randn(6, 3, 8).double()
    pre, post, h_res = liger_coefficients(to_liger(ours), x)
    assert_close(h_res @ x + post[..., None] * torch.sin(pre[:, None] @ x), ours(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("spread", "median", "worst"), [(0.5, 1e-6, 1e-5), (1, 1e-6, 3e-3), (2, 1e-4, 0.05), (4, 0.02, 0.3)]
)
def test_the_gap_to_liger_is_what_sinkhorn_has_not_converged(spread, median, worst):
    """Run with -s to see the table in the guide."""
    gaps = []
    for _ in range(20):
        ours, x = connection(spread, streams=4), torch.randn(100, 4, 8).double()
        gaps.append((ours.coefficients(x)[2] - liger_coefficients(to_liger(ours), x)[2].mT).abs().amax((1, 2)))
    gap = torch.cat(gaps)
    print(f"\nlogits of deviation {spread}: median {gap.median():.0e}, worst {gap.max():.0e}")
    assert gap.median() < median
    assert gap.max() < worst


@pytest.mark.parametrize(("there", "back"), [(to_liger, from_liger), (to_transformers, from_transformers)])
def test_a_whole_model_comes_back_bit_for_bit(there, back):
    model = nn.Sequential(nn.Linear(8, 8), connection(branch=nn.Linear(8, 8)), connection(branch=connection()))
    converted = there(model)
    assert ("1.layer.weight" if there is to_liger else "1.branch.weight") in converted
    assert_close(back(converted), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_liger(connection(kind="hc")), "kind 'hc'"),
        (lambda: to_liger(connection().state_dict()), "give the module"),
        (lambda: to_transformers(nn.Linear(2, 2)), "holds no HyperConnection"),
        (lambda: from_liger(connection()), "expected tensors named phi"),
        (lambda: from_transformers({"a.fn": torch.ones(8, 4)}), r"lacks a\.base, a\.scale"),
        (lambda: from_liger(to_liger(connection()) | {"b": torch.ones(7)}), "is no connection's"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(UsageError, match=message):
        call()


AGAINST_LIGER = """
import torch
from liger_kernel.transformers.mhc import LigerMHC
import mhc
from mhc.integrations import from_liger, to_liger

torch.manual_seed(0)
theirs = LigerMHC(torch.nn.Linear(32, 32), hc=4, c=32, pre_eps=1e-6, phi_dtype=torch.float32, allow_fp32=True)
ours, x = mhc.HyperConnection(32, torch.nn.Linear(32, 32)), torch.randn(2, 3, 4, 32)
with torch.no_grad():
    ours.load_state_dict(from_liger(theirs))
    torch.testing.assert_close(ours(x), theirs(x))
    for parameter, deviation in ((ours.weight, 0.03), (ours.bias, 0.4), (ours.scale, 1.0)):
        parameter.normal_(std=deviation)
    theirs.load_state_dict(to_liger(ours))
    torch.testing.assert_close(ours(x), theirs(x))
"""


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("liger_kernel") is None, reason="liger-kernel is not installed")
def test_against_ligers_own_kernels_in_tritons_interpreter():
    subprocess.run([sys.executable, "-c", AGAINST_LIGER], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
