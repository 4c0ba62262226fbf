"""How far a CPU rank's memory grows in a sharded run, beside its share of the training state and `mhc plan`.

    torchrun --standalone --nproc-per-node 8 benchmarks/rank_memory.py [KEY=VALUE ...]

The run starts, trains and saves in shards; a second resumes it. Growth is the peak resident size of the largest
rank over its size before the run, after a tiny run has loaded the libraries. It needs Linux.
"""

import gc
import os
import re
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch

from mhc.plan.planner import make_plan
from mhc.training import ranks
from mhc.training.cli.compose import compose_config
from mhc.training.hardware import reset_peak_memory
from mhc.training.run import train

RANKS = int(os.environ.get("WORLD_SIZE", 1))
SETTINGS = [
    *("model.dim=256", "model.layers=6", "model.num_experts=32", "model.hidden_dim=1024", f"parallel.experts={RANKS}"),
    *(f"trainer.devices={RANKS}", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "sample.tokens=0"),
    *("checkpoint.sharded=true", "data.val_fraction=0.002", "resume=auto"),
]
TINY = ["model.layers=2", "model.hidden_dim=8", "trainer.max_steps=1"]


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(words):
    gc.collect()
    reset_peak_memory(torch.device("cpu"))
    before = resident("VmRSS")
    with redirect_stdout(sys.stderr):
        train(compose_config(words))
    return max(ranks.gather(resident("VmHWM") - before))


def main():
    settings, folder = [*SETTINGS, *sys.argv[1:]], tempfile.mkdtemp(prefix="mhc-")
    try:
        growth([*settings, *TINY, f"run_dir={folder}/tiny"])
        run = f"run_dir={ranks.gather(folder)[0]}/run"
        grown = {name: growth([*settings, run, f"trainer.max_steps={n}"]) for name, n in (("start", 3), ("resume", 5))}
    finally:
        shutil.rmtree(folder)
    plan = make_plan(compose_config(settings))
    share = 16 * plan.parameters / RANKS
    ranks.log(f"{plan}\n\n| run | growth, MiB | of a rank's share of weights, gradients and AdamW | plan over growth |")
    ranks.log("|---|---|---|---|")
    for name, size in grown.items():
        ranks.log(f"| {name} | {size / 2**20:.0f} | {size / share:.2f} | {plan.peak_bytes / size:.2f} |")


if __name__ == "__main__":
    main()
