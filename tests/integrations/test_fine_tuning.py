"""A retrofitted model under transformers' Trainer and PEFT."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from mhc.integrations.transformers import add_hyper_connections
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


def test_adding_after_lora_works_and_warns_that_peft_will_not_save_them():
    model = get_peft_model(tiny.model("llama"), LoraConfig(task_type="CAUSAL_LM"))
    with pytest.warns(UserWarning, match="modules_to_save"):
        add_hyper_connections(model)
    _, gradients = tiny.logits_and_gradients(model)
    assert any("lora_B" in name and gradient.any() for name, gradient in gradients.items())
    assert any("_hc." in name and gradient.any() for name, gradient in gradients.items())
