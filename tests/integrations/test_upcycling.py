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


def test_in_a_model_the_experts_part_and_the_block_is_left_alone():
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
    ],
)
def test_refusals(block, options, message):
    with pytest.raises(UsageError, match=message):
        upcycle(block(), 4, 2, **options)
