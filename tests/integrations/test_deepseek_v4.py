import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import mhc
from mhc.errors import UsageError
from mhc.integrations.transformers import fuse_hyper_connections
from tests.integrations import tiny


@pytest.mark.parametrize("changes", [{}, {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 1e-2, "rms_norm_eps": 0.1}])
def test_same_parameters_keys_logits_and_gradients(changes):
    model = tiny.disturb(tiny.model("deepseek_v4", **changes))
    expected, parameters = tiny.logits_and_gradients(model), list(model.named_parameters())
    kept = tiny.kept_bytes(model, lambda: model(tiny.tokens()))
    assert fuse_hyper_connections(fuse_hyper_connections(model)) is model
    assert [(name, id(p)) for name, p in model.named_parameters()] == [(name, id(p)) for name, p in parameters]
    mhc.backends.clear_used()
    assert_close(tiny.logits_and_gradients(model), expected, atol=2e-5, rtol=1e-4)
    assert {"read_streams", "write_streams"} <= set(mhc.backends.used())
    assert tiny.kept_bytes(model, lambda: model(tiny.tokens())) < kept

    model = copy.deepcopy(model).train()
    model.gradient_checkpointing_enable()
    assert_close(tiny.logits_and_gradients(model), expected, atol=2e-5, rtol=1e-4)


def test_generates_the_same_and_saves_a_stock_checkpoint(tmp_path):
    model = fuse_hyper_connections(tiny.model("deepseek_v4"))
    model.save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not isinstance(stock.model.layers[0].attn_hc, mhc.HyperConnection)
    assert_close(stock.state_dict(), model.state_dict())
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(tiny.tokens(), **options), stock.generate(tiny.tokens(), **options))

    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    expected = narrow(tiny.tokens()).logits
    assert (fuse_hyper_connections(narrow)(tiny.tokens()).logits - expected).abs().median() < 0.05


def test_another_family_is_refused():
    with pytest.raises(UsageError, match=r"LlamaForCausalLM \(llama\).*add_hyper_connections"):
        fuse_hyper_connections(tiny.model("llama"))
