"""How far a CPU rank's memory grows in a sharded run, beside its share of the training state and `mhc plan`.

    torchrun --standalone --nproc-per-node 8 benchmarks/rank_memory.py [KEY=VALUE ...]
    torchrun --standalone --nproc-per-node 4 benchmarks/rank_memory.py model=pretrained [KEY=VALUE ...]

The model has 150M parameters: the reference model, or a Qwen3-MoE that is first saved in bf16 as the hub has it.

The run loads, trains and saves in shards; a second resumes it. Growth is the peak resident size of the largest
rank over its size before the run, after a tiny run has loaded the libraries. It needs Linux.
"""

import gc
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch

from mhc.plan.planner import make_plan
from mhc.training import ranks
from mhc.training.cli.compose import compose_config
from mhc.training.hardware import reset_peak_memory
from mhc.training.run import train

RANKS = int(os.environ.get("WORLD_SIZE", 1))
SETTINGS = [
    *(f"trainer.devices={RANKS}", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "sample.tokens=0"),
    *("checkpoint.sharded=true", "data.val_fraction=0.002", "resume=auto", f"parallel.experts={RANKS}"),
]
DIM, EXPERTS = 256, 32


def write_stock(folder, layers, hidden_dim):
    import transformers

    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": layers}
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": hidden_dim}
    config = transformers.Qwen3MoeConfig(vocab_size=257, hidden_size=DIM, **heads, **experts)
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="100MB")


def model_keys(folder, layers, hidden_dim, write=True):
    if "model=pretrained" not in sys.argv:
        sizes = {"dim": DIM, "layers": layers, "num_experts": EXPERTS, "hidden_dim": hidden_dim}
        return [f"model.{key}={size}" for key, size in sizes.items()]
    if write:  # In another process, or the run could reuse the memory that this leaves behind.
        writer = multiprocessing.get_context("fork").Process(target=write_stock, args=(folder, layers, hidden_dim))
        writer.start()
        writer.join()
    return [f"model.name={folder}", "data.tokenizer=bytes"]


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(words):
    gc.collect()
    reset_peak_memory(torch.device("cpu"))
    before, peaks = resident("VmRSS"), []

    def noting_the_peak(*args, **kwargs):  # The trainer leaves loading out of its own figure.
        peaks.append(resident("VmHWM"))
        reset_peak_memory(*args, **kwargs)

    with (
        patch("mhc.training.run.reset_peak_memory", noting_the_peak),
        patch("mhc.training.checkpoint.callback.reset_peak_memory", noting_the_peak),
        redirect_stdout(sys.stderr),
    ):
        train(compose_config(words))
    return max(ranks.gather(max(*peaks, resident("VmHWM")) - before))


def main():
    folder = tempfile.mkdtemp(prefix="mhc-")
    try:
        tiny = model_keys(f"{folder}/tiny-model", 2, 8)
        model_keys(f"{folder}/model", 6, 1024, write=os.environ.get("RANK", "0") == "0")
        growth([*SETTINGS, *sys.argv[1:], *tiny, "trainer.max_steps=1", f"run_dir={folder}/tiny"])
        shared = ranks.gather(folder)[0]
        settings = [*SETTINGS, *model_keys(f"{shared}/model", 6, 1024, write=False), *sys.argv[1:]]
        run = f"run_dir={shared}/run"
        grown = {name: growth([*settings, run, f"trainer.max_steps={n}"]) for name, n in (("start", 3), ("resume", 5))}
        plan = make_plan(compose_config(settings))
        ranks.gather(None)  # Every rank has read the model's config.
    finally:
        shutil.rmtree(folder)
    share = 16 * plan.parameters / RANKS
    if compose_config(settings).lora.rank:
        share = sum(plan.memory[0][kind] for kind in ("weights", "gradients", "optimiser"))
    ranks.log(f"{plan}\n\n| run | growth, MiB | of a rank's share of weights, gradients and AdamW | plan over growth |")
    ranks.log("|---|---|---|---|")
    for name, size in grown.items():
        ranks.log(f"| {name} | {size / 2**20:.0f} | {size / share:.2f} | {plan.peak_bytes / size:.2f} |")


if __name__ == "__main__":
    main()
