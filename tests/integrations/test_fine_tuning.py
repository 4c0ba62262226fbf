"""A retrofitted model under transformers' Trainer and PEFT."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from mhc.errors import UsageError
from mhc.integrations.transformers import add_hyper_connections, upcycle_model
from tests.integrations import tiny


def trainer(model, folder, **options):
    ids = tiny.tokens(8)
    mask = (torch.arange(10) < torch.arange(3, 11)[:, None]).long()
    data = [
        {"input_ids": row, "attention_mask": real, "labels": row.masked_fill(real == 0, -100)}
        for row, real in zip(ids, mask, strict=True)
    ]
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    return Trainer(model, arguments, train_dataset=data)


def test_trainer_trains_saves_and_resumes(tmp_path):
    model = add_hyper_connections(tiny.model("llama"))
    trainer(model, tmp_path / "whole", gradient_checkpointing=True, bf16=True).train()
    assert model.model.layers[0].ffn_hc.weight.abs().max() > 1e-2
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-4").state_dict(), model.state_dict())

    resumed = add_hyper_connections(tiny.model("llama"))
    again = trainer(resumed, tmp_path / "resumed", gradient_checkpointing=True, bf16=True)
    again.train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    assert_close(resumed.state_dict(), model.state_dict())


def test_lora_trains_saves_and_merges_with_the_connections(tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["attn_hc", "ffn_hc"])
    model = get_peft_model(add_hyper_connections(tiny.model("llama")), config)
    trainer(model, tmp_path, gradient_checkpointing=True).train()
    expected = model.eval()(tiny.tokens()).logits
    with model.disable_adapter():
        assert_close(model(tiny.tokens()).logits, tiny.model("llama")(tiny.tokens()).logits, atol=2e-4, rtol=0)

    loaded = PeftModel.from_pretrained(add_hyper_connections(tiny.model("llama")), tmp_path / "checkpoint-4")
    assert_close(loaded(tiny.tokens()).logits, expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.model.layers[0].ffn_hc.weight.abs().max() > 1e-2
    assert_close(merged(tiny.tokens()).logits, expected, atol=1e-4, rtol=0)


def test_adding_after_lora_is_refused_until_it_is_merged():
    model = get_peft_model(tiny.model("llama"), LoraConfig(task_type="CAUSAL_LM"))
    with pytest.raises(UsageError, match="before get_peft_model"):
        add_hyper_connections(model)
    assert hasattr(add_hyper_connections(model.merge_and_unload()).model.layers[0], "attn_hc")


CHANGES = {
    "connections": (add_hyper_connections, {"modules_to_save": ["attn_hc", "ffn_hc"]}),
    "upcycled": (lambda model: upcycle_model(model, 4, 2), {"target_parameters": ["experts.down"]}),
}


def train_adapter(base, options, folder):
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()(tiny.tokens()).logits


@pytest.mark.filterwarnings("ignore:Could not find a config file")
@pytest.mark.parametrize(("change", "options"), CHANGES.values(), ids=CHANGES)
def test_an_adapter_does_not_open_on_the_unchanged_base(tmp_path, change, options):
    tiny.model("llama").save_pretrained(tmp_path / "plain")
    folder = tmp_path / "adapter"
    expected = train_adapter(change(AutoModelForCausalLM.from_pretrained(tmp_path / "plain")), options, folder)
    for loader in (AutoPeftModelForCausalLM, AutoModelForCausalLM):
        with pytest.raises((OSError, ValueError), match=r"add them to it again, then call PeftModel\.from_pretrained"):
            loader.from_pretrained(str(folder))
    base = change(AutoModelForCausalLM.from_pretrained(tmp_path / "plain"))
    assert_close(PeftModel.from_pretrained(base, folder)(tiny.tokens()).logits, expected)


@pytest.mark.parametrize(("change", "options"), CHANGES.values(), ids=CHANGES)
def test_an_adapter_on_a_saved_changed_base_opens_by_itself(tmp_path, change, options):
    change(tiny.model("llama")).save_pretrained(tmp_path / "base")
    expected = train_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), options, tmp_path / "adapter")
    assert_close(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(tiny.tokens()).logits, expected)
