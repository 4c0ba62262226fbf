"""Which modules are blocks, and that each becomes an FSDP unit."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

import mhc
from mhc.parallel import shard_model
from mhc.parallel.blocks import find_blocks
from tests.parallel.launcher import as_rank


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))


def two(make):
    return [make(), make()]


def moe_layers():
    return Holder(layers=nn.ModuleList(two(lambda: Holder(moe=mhc.MoE(4, 4, 2, 1)))))


def stock(family, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes, **options))


BRANCHES = ["sublayers.0.branch", "sublayers.1.branch"]
MODELS = {
    "ours": (lambda: mhc.models.Transformer(8, 8, 1, 2), BRANCHES),
    "ours, dense": (
        lambda: mhc.models.Transformer(8, 8, 1, 2, dense_layers=1, connection="residual"),
        BRANCHES,
    ),
    "gpt2": (lambda: stock("gpt2"), ["transformer.h.0", "transformer.h.1"]),
    "llama": (lambda: stock("llama", intermediate_size=8), ["model.layers.0", "model.layers.1"]),
    "a dict with the layers in it": (
        lambda: Holder(net=nn.ModuleDict({"wte": nn.Embedding(4, 4), "h": nn.ModuleList(two(mlp))})),
        ["net.h.0", "net.h.1"],
    ),
    "layers within a sequence": (
        lambda: nn.Sequential(nn.Embedding(4, 4), nn.Dropout(), nn.Sequential(*two(mlp))),
        ["0", "2.0", "2.1"],
    ),
    "experts within layers": (
        lambda: Holder(h=nn.ModuleList(two(lambda: Holder(experts=nn.ModuleList(two(mlp)))))),
        ["h.0", "h.1"],
    ),
    "groups of layers": (
        lambda: nn.Sequential(moe_layers(), nn.Linear(4, 4)),
        ["0.layers.0", "0.layers.1", "1"],
    ),
    "connections": (
        lambda: nn.Sequential(mhc.HyperSequential(*two(lambda: mhc.HyperConnection(4, mlp())))),
        ["0.0.branch", "0.1.branch"],
    ),
    "no stack": (lambda: Holder(layer=nn.Linear(4, 4)), []),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_block_is_a_unit(name):
    build, expected = MODELS[name]
    with torch.device("meta"):
        model = build()
    blocks = find_blocks(model)
    assert [name for name, module in model.named_modules() if module in blocks] == expected
    with as_rank(0, 2):
        shard_model(model, shard=2, device_type="cpu")
    assert [name for name, module in model.named_modules() if isinstance(module, FSDPModule)] == ["", *expected]
