import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mhc
from mhc.errors import UsageError
from mhc.integrations import upcycle
from tests.integrations import tiny


class Numbered(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = (nn.Linear(*shape, bias=False) for shape in ((32, 20), (32, 20), (20, 32)))

    def forward(self, x):
        return self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))


def mlp(family, **changes):
    return tiny.model(family, **changes).model.layers[0].mlp


BLOCKS = {
    "ours": lambda: mhc.nn.SwiGLU(32, 20, limit=0.3),
    "llama": lambda: mlp("llama"),
    "phi3": lambda: mlp("phi3"),
    "deepseek_v4": lambda: mlp("deepseek_v4").shared_experts,
    "numbered": Numbered,
}


@pytest.mark.parametrize("block", BLOCKS)
def test_starts_with_the_blocks_output(block):
    dense, x = BLOCKS[block](), torch.randn(2, 7, 32)
    assert_close(upcycle(dense, 4, 2)(x), dense(x))


@pytest.mark.parametrize("options", [{"score": "sigmoid", "routed_scale": 2.5}, {"shared_experts": 2}])
def test_options_keep_the_output(options):
    dense, x = Numbered().double(), torch.randn(7, 32).double()
    assert_close(upcycle(dense, 3, 1, **options)(x), dense(x))


def test_bf16():
    dense, x = Numbered().bfloat16(), torch.randn(7, 32).bfloat16()
    assert_close(upcycle(dense, 4, 2)(x), dense(x), atol=4e-3, rtol=0.02)


def test_in_a_model_the_experts_diverge_and_the_block_is_left_alone():
    model = tiny.model("llama")
    expected, layer = model(tiny.tokens()).logits, model.model.layers[0]
    dense, before = layer.mlp, layer.mlp.down_proj.weight.clone()
    layer.mlp = upcycle(dense, 4, 2)
    assert_close(tiny.logits_and_gradients(model)[0], expected)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert not torch.allclose(*layer.mlp.experts.down[:2])
    assert torch.equal(dense.down_proj.weight, before)


@pytest.mark.parametrize(
    ("block", "options", "message"),
    [
        (lambda: mlp("llama", hidden_act="gelu", initializer_range=0.02), {}, "does not compute"),
        (lambda: mlp("llama", hidden_act="gelu").bfloat16(), {}, "does not compute"),
        (lambda: mlp("llama", mlp_bias=True), {}, "biases"),
        (lambda: nn.Linear(2, 2), {}, "Linear is not a SwiGLU block"),
        (lambda: Numbered().to("meta"), {}, "meta"),
        (Numbered, {"renormalize": False}, "sum to 1"),
        (Numbered, {"hidden_dim": 10}, "hidden_dim=10.*hidden_dim=20.*use split"),
        (Numbered, {"split": 3}, "split=3 does not divide"),
        (Numbered, {"split": 5}, "multiple of 5"),
    ],
)
def test_refusals(block, options, message):
    with pytest.raises(UsageError, match=message):
        upcycle(block(), 4, 2, **options)


@pytest.mark.parametrize(("experts", "top_k", "split"), [(8, 4, 4), (6, 4, 2), (4, 4, 4)])
def test_finer_experts_keep_the_output_if_a_token_takes_whole_copies(experts, top_k, split):
    dense, x = Numbered(), torch.randn(50, 32)
    moe = upcycle(dense, experts, top_k, split=split)
    assert moe.experts.down.shape == (experts, 32, 20 // split)
    assert_close(moe(x), dense(x))


def test_fewer_slices_than_a_copy_keep_its_mean():
    dense, x = Numbered(), torch.randn(7, 32)
    moe, outputs = upcycle(dense, 4, 2, split=4), []
    moe.router.weight.data.zero_()
    for pair in itertools.combinations(range(4), 2):
        moe.router.bias.zero_()[list(pair)] = 1
        outputs.append(moe(x))
    assert not torch.allclose(outputs[0], outputs[1])
    assert_close(torch.stack(outputs).mean(0), dense(x))
