"""Each private name of transformers and accelerate still does what we use it for."""

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module
from transformers import PreTrainedModel

from mhc.integrations.transformers import private, versions
from tests.integrations import tiny


@pytest.mark.parametrize("name", ["_init_weights", "_keep_in_fp32_modules_strict", "_get_dtype_plan", "_from_config"])
def test_a_missing_name_is_reported(monkeypatch, name):
    monkeypatch.delattr(PreTrainedModel, name)
    with pytest.raises(versions.UnsupportedVersionError, match=name):
        private.check()


def test_initialising_reaches_the_hook_and_skips_marked_modules(monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "_init_weights", PreTrainedModel._init_weights)
    model, seen = tiny.model("llama"), []
    private.before_initialising(lambda _, module: seen.append(module))
    model.model.marked, model.model.new = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    private.mark_initialised(model.model.marked)
    model.init_weights()
    assert seen == [model.model.new]


def test_kept_tensors_load_in_fp32(tmp_path):
    class Kept(type(tiny.model("llama"))):
        def post_init(self):
            private.keep_in_fp32(self, ["lm_head"])
            super().post_init()

    tiny.model("llama").save_pretrained(tmp_path)
    model = Kept.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert (model.lm_head.weight.dtype, model.model.norm.weight.dtype) == (torch.float32, torch.bfloat16)


def test_the_gate():
    gate, up = torch.randn(2, 3, 48)
    got = private.gate_of(tiny.model("mixtral").model.layers[0].mlp.experts)(torch.cat([gate, up], -1))
    torch.testing.assert_close(got, torch.nn.functional.silu(gate) * up)


def test_offloading_is_told_from_the_meta_device():
    assert private.offloaded(cpu_offload(torch.nn.Linear(2, 2)))
    assert not private.offloaded(torch.nn.Linear(2, 2, device="meta"))


def test_a_hooked_module_follows_its_new_class():
    module = torch.nn.Identity()
    assert not private.hooked_by_accelerate(module)
    add_hook_to_module(module, ModelHook())
    assert private.hooked_by_accelerate(module)
    module.__class__ = torch.nn.Tanh
    private.rebind_accelerate_hook(module)
    assert module(torch.ones(())) == torch.ones(()).tanh()
