"""`MoE(router=...)`: a user's projection in place of the router's weight."""

import pytest
import torch
from torch import nn

import mhc
from mhc import reference
from mhc.data import load_tokenizer
from mhc.errors import UsageError
from mhc.formats.export import export_model
from mhc.integrations import upcycle
from mhc.models import Transformer
from tests.compare import assert_near


def two_layers(dim, num_experts):
    return nn.Sequential(nn.Linear(dim, 5), nn.Tanh(), nn.Linear(5, num_experts))


@pytest.mark.parametrize("compiles", [False, True])
def test_it_gives_the_logits_and_is_trained_and_balanced(compiles):
    own, x = two_layers(8, 4), torch.randn(12, 8)
    before = own[0].weight.clone()
    moe = mhc.MoE(8, 6, 4, 2, router=own)
    assert torch.equal(own[0].weight, before)
    ids, weights, scores = reference.route(own(x), torch.eye(4), 0, 2)
    out = reference.experts(x, ids, weights, moe.experts.gate_up, moe.experts.down)
    want = out.square().sum() + 1e-3 * reference.balance_loss(scores, ids)
    call = torch.compile(moe, backend="aot_eager", fullgraph=True) if compiles else moe
    got = call(x).square().sum() + mhc.aux_loss(moe)
    assert_near(*([loss, *torch.autograd.grad(loss, list(moe.parameters()))] for loss in (got, want)))
    mhc.update_balance(moe)
    assert moe.router.bias.any()


def test_a_frozen_one_keeps_its_bias_and_autocast_does_not_round_it():
    moe, x = mhc.MoE(8, 6, 4, 2, router=two_layers), torch.randn(12, 8).bfloat16()
    moe.router.requires_grad_(False)
    with torch.autocast("cpu"):
        logits = moe.router(x).logits
    assert torch.equal(logits, moe.router.projection(x.float()))
    mhc.update_balance(moe)
    assert not moe.router.bias.any()
    assert moe.bfloat16()(x).dtype == torch.bfloat16


def test_one_that_does_not_fit_is_refused():
    with pytest.raises(UsageError, match=r"what router returns must have shape \[3, 4\]"):
        mhc.MoE(8, 6, 4, 2, router=nn.Linear(8, 5))(torch.randn(3, 8))
    with pytest.raises(UsageError, match="not a whole Router"):
        mhc.MoE(8, 6, 4, 2, router=mhc.nn.Router(8, 4, 2))


def test_upcycling_keeps_the_blocks_output_or_refuses():
    dense, x = mhc.nn.SwiGLU(8, 6), torch.randn(12, 8)
    assert_near(upcycle(dense, 4, 2, router=two_layers)(x), dense(x))
    with pytest.raises(UsageError, match="leave out router"):
        upcycle(dense, 4, 2, split=2, router=two_layers)


@pytest.mark.parametrize("kind", ["safetensors", "transformers"])
def test_an_export_whose_config_cannot_build_it_is_refused(tmp_path, kind):
    model = Transformer(257, 8, 1, 2, num_experts=4, top_k=2, hidden_dim=6)
    (moe,) = (module for module in model.modules() if isinstance(module, mhc.MoE))
    moe.router = mhc.nn.Router(8, 4, 2, router=two_layers)
    with pytest.raises(UsageError, match="router"):
        export_model(model, load_tokenizer("bytes"), tmp_path / "out", format=kind, seq_len=8)
