"""Small base models for LoRA, and the jobs that run on two ranks."""

import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.data.conversations import jsonl, sums, tokenizer_for, trl_templates
from tests.training import jobs

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": SMALL | {"intermediate_size": 24, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "qwen3_moe": SMALL | EXPERTS | {"num_experts": 4},
    "gpt_oss": SMALL | {"intermediate_size": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
}
LORA = {"lora__rank": 2, "optim__lr": 0.03, "trainer__max_steps": 4, "trainer__peak_flops": 1e9}
LORA["optim__eps"] = 1e-4  # Or AdamW would turn the rounding of a gradient near zero into a whole step.


def stock_base(folder, family, seed=0, dtype=torch.float32, config=None):
    tokenizer = tokenizer_for(trl_templates()["qwen2_5_vl"], folder)
    config = config or AutoConfig.for_model(family, **FAMILIES[family])
    config.update({"vocab_size": len(tokenizer), "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 1})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek-V4's hash routing starts with every token on one expert.
            table.copy_(torch.rand(len(table), 4).argsort()[:, :2])
    model.to(dtype).save_pretrained(folder)
    return folder


def on_stock(run, base, *callbacks, **changes):
    """Chat fine-tuning of the model in the folder `base`."""
    path = Path(run).parent / "sums.jsonl"
    data = {"data__path": path if path.exists() else jsonl(path, sums(40)), "data__format": "chat"}
    data |= {"data__seq_len": 96, "data__val_fraction": 0.2, "data__batch_size": 4}
    words = ("model=pretrained", f"model.name={base}")
    return jobs.job(run, *callbacks, words=words, **LORA | data | changes)


def on_reference(run, base, *callbacks, **changes):
    return jobs.job(run, *callbacks, **LORA | {"init_from": base} | changes)


def comparable_jobs(folder):
    """Each job, which takes a run folder and any changes, and its layout on two ranks."""
    reference = partial(on_reference, base=folder / "reference", model__quant="none")
    return {
        "experts": (reference, {"parallel__experts": 2, "checkpoint__sharded": True}),
        "fsdp": (partial(on_stock, base=folder / "llama"), {"parallel__shard": 2}),
        "v4": (partial(on_stock, base=folder / "deepseek_v4"), {"parallel__experts": 2}),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder = Path(sys.argv[1])
    for name, (job, layout) in comparable_jobs(folder).items():
        job(folder / name, **layout)
        job(folder / f"{name}-resumed", resume=folder / name / "checkpoints" / "step-00000002.ckpt", **layout)
