"""A PEFT model under `patch_model`, against PEFT's own path."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from mhc.data import load_tokenizer
from mhc.formats.export import export_model
from mhc.integrations.transformers import patch_model, upcycle_model
from mhc.models import Transformer
from tests.integrations import tiny

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def lora(parameters=BOTH, **options):
    settings = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "q_b_proj"], "init_lora_weights": False}
    return LoraConfig(target_parameters=parameters, **settings | options)


def pair(base, config=None):
    """PEFT's own model, and a copy of it under `patch_model`."""
    theirs = get_peft_model(base, config or lora())
    return theirs, patch_model(copy.deepcopy(theirs))


def without_parametrisations(run):
    """PEFT's path builds `W + sBA` by one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(parametrize, "register_parametrization")
        return run()


def assert_same(ours, theirs, fast=True):
    found = (
        without_parametrisations(lambda: tiny.logits_and_gradients(ours)) if fast else tiny.logits_and_gradients(ours)
    )
    torch.testing.assert_close(found, tiny.logits_and_gradients(theirs), rtol=1e-4, atol=1e-5)
    assert all("lora_" in name for name in found[1])
    return found


def logits(model):
    return model(tiny.tokens()).logits


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", lora()),
        ("deepseek_v4", lora(use_rslora=True)),
        ("gpt_oss", lora()),
        ("mixtral", lora(BOTH[1:])),
    ],
)
def test_stock_experts(family, config, capsys):
    theirs, ours = pair(tiny.model(family), config)
    assert f"{2 * len(config.target_parameters)} adapters on mhc's kernels" in capsys.readouterr().err
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    _, gradients = assert_same(ours, theirs)
    assert all(gradient.any() for gradient in gradients.values())
    ours.train().gradient_checkpointing_enable()
    assert_same(ours, theirs)


def test_an_upcycled_model():
    theirs, ours = pair(upcycle_model(tiny.model("llama"), 4, 2), lora(["experts.gate_up", "experts.down"]))
    assert_same(ours, theirs)


def test_our_export(tmp_path):
    export_model(Transformer(dim=16, layers=1, heads=2), load_tokenizer("bytes"), tmp_path, format="transformers")
    theirs, ours = pair(AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True))
    assert_same(ours, theirs)


def test_all_that_peft_does_with_adapters(tmp_path):
    theirs = get_peft_model(tiny.model("qwen3_moe"), lora())
    theirs.add_adapter("other", lora(r=2))
    ours, base = patch_model(patch_model(copy.deepcopy(theirs))), logits(tiny.model("qwen3_moe"))
    for active in (["other"], ["default", "other"], ["default"]):
        for model in (ours, theirs):
            model.base_model.set_adapter(active)
        adapted, _ = assert_same(ours, theirs)
    assert (adapted - base).abs().max() > 0.1

    with ours.disable_adapter():
        torch.testing.assert_close(logits(ours), base, rtol=1e-4, atol=1e-5)
    ours.save_pretrained(tmp_path)
    others = [PeftModel.from_pretrained(tiny.model("qwen3_moe"), tmp_path), copy.deepcopy(ours).merge_and_unload()]
    ours.merge_adapter()
    for model in (*others, ours):
        torch.testing.assert_close(logits(model), adapted, rtol=1e-4, atol=1e-5)
    ours.unmerge_adapter()
    assert_same(ours, theirs)
    ours.set_experts_implementation("eager")
    assert_same(ours, theirs, fast=False)
    torch.testing.assert_close(logits(patch_model(ours).unload()), base, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("expert_quant", ["none", "int8"])
def test_frozen_experts_take_no_gradient(expert_quant):
    theirs, ours = pair(tiny.model("qwen3_moe"))
    patch_model(ours, expert_quant=expert_quant)
    (found, gradients), (exact, wanted) = (tiny.logits_and_gradients(model) for model in (ours, theirs))
    assert (float((found - exact).norm() / exact.norm()) > 1e-3) == (expert_quant == "int8")
    assert all(torch.cosine_similarity(gradients[n].flatten(), wanted[n].flatten(), 0) > 0.9 for n in wanted)
    with FlopCounterMode(display=False) as counter:
        without_parametrisations(lambda: tiny.logits_and_gradients(ours))
    flops = {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}
    rows, frozen, thin = 2 * 20 * 2, 3 * 32 * 24, 3 * (32 + 48 + 24 + 32)
    assert flops["mhc.lora_swiglu_backward"] == 2 * rows * (frozen + 2 * thin)


def test_what_stays_on_their_path_is_named(capsys):
    theirs, ours = pair(tiny.model("gpt_oss"), lora([*BOTH, "experts.down_proj_bias"]))
    assert "2 x PEFT's adapter on down_proj_bias (it is not one of the two matrices)" in capsys.readouterr().err
    assert_same(ours, theirs, fast=False)
