"""A transformers whose insides have moved gets a clear error, and no model is left half changed."""

import sys

import pytest
import torch
import transformers
from transformers.integrations import moe

from mhc.errors import MissingExtraError, UsageError
from mhc.integrations.transformers import add_hyper_connections, experts, fuse_hyper_connections, versions
from tests.integrations import tiny


def refused(message):
    return pytest.raises(versions.UnsupportedVersionError, match=f"{transformers.__version__}.*{message}.*was tried")


def test_a_missing_hook(monkeypatch):
    monkeypatch.delattr(moe, "ExpertsInterface")
    with refused("ExpertsInterface"):
        versions.check()


def test_a_missing_flag(monkeypatch):
    monkeypatch.setattr(moe, "use_experts_implementation", lambda has_gate=True, is_transposed=False: None)
    with refused("has_bias"):
        versions.check()


def test_a_feature_that_needs_a_recent_version(monkeypatch):
    versions.check_recent("this")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.10.4")
    with pytest.raises(UsageError, match=r"this needs transformers 5\.20 or later, not 5\.10\.4"):
        versions.check_recent("this")


def test_no_transformers_at_all(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingExtraError, match="'transformers' extra"):
        versions.check()


def test_a_new_option_stops_only_the_experts_that_set_it(monkeypatch):
    monkeypatch.setattr(moe.ExpertsInterface, "_global_mapping", dict(moe.ExpertsInterface._global_mapping))
    monkeypatch.setattr(moe, "use_experts_implementation", lambda has_gate=True, has_novelty=False: None)
    experts.register()
    model = tiny.model("mixtral")
    model.set_experts_implementation("mhc")
    model(tiny.tokens())
    model.model.layers[1].mlp.experts.has_novelty = True
    with refused("has_novelty"):
        model(tiny.tokens())


def parallel(self, x, **kwargs):
    return x + self.self_attn(self.input_layernorm(x), **kwargs)[0] + self.mlp(self.post_attention_layernorm(x))


def scaled_residual(self, x, **kwargs):
    x = 0.9 * x + self.self_attn(self.input_layernorm(x), **kwargs)[0]
    return x + self.mlp(self.post_attention_layernorm(x))


@pytest.mark.parametrize("forward", [parallel, scaled_residual])
def test_a_layer_of_another_shape(monkeypatch, forward):
    model = tiny.model("llama")
    monkeypatch.setattr(type(model.model.layers[0]), "forward", forward)
    before = str(model), model(tiny.tokens()).logits
    with refused("LlamaDecoderLayer does not compute"):
        add_hyper_connections(model)
    assert str(model) == before[0]
    assert torch.equal(model(tiny.tokens()).logits, before[1])


def test_a_v4_connection_with_another_formula(monkeypatch):
    model = tiny.model("deepseek_v4")
    theirs = type(model.model.layers[0].attn_hc)
    own_forward = theirs.forward

    def transposed(self, x):
        post, comb, collapsed = own_forward(self, x)
        return post, comb.mT, collapsed

    monkeypatch.setattr(theirs, "forward", transposed)
    with refused("DeepseekV4DecoderLayer does not compute"):
        fuse_hyper_connections(model)
    assert type(model.model.layers[0].attn_hc) is theirs
