"""The whole job on Tiny Shakespeare: our two recipes, with and without mHC, against GPT-2 on nanoGPT's CPU recipe.

python benchmarks/shakespeare.py tinyshakespeare.txt [--only shakespeare-quick]

Every arm holds out the last 10% and validates on all of it. Times are of the training steps alone.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import GPT2Config, GPT2LMHeadModel

EXPERIMENTS = ("shakespeare-quick", "shakespeare")
STEPS, BATCH, LENGTH, WARMUP = 2000, 12, 64, 100


def gpt2(text: bytes, seed: int) -> dict[str, float]:
    """4 layers of width 128 on the text's own alphabet; AdamW at 1e-3, with a cosine down to a tenth."""
    torch.manual_seed(seed)
    alphabet, ids = torch.tensor(list(text)).unique(return_inverse=True)
    train, held_out = ids.tensor_split([int(0.9 * len(ids))])
    sizes = {"vocab_size": len(alphabet), "n_positions": LENGTH, "n_embd": 128, "n_layer": 4, "n_head": 4}
    off = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": None, "eos_token_id": None}
    # nanoGPT's activation, which is also faster than GPT-2's own.
    model = GPT2LMHeadModel(GPT2Config(**sizes, **off, activation_function="gelu", use_cache=False))
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim >= 2) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99))

    def factor(step: int) -> float:
        fall = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        return (step + 1) / (WARMUP + 1) if step < WARMUP else 0.1 + 0.9 * fall

    def loss(windows: Tensor) -> Tensor:
        return F.cross_entropy(model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())

    schedule, windows = torch.optim.lr_scheduler.LambdaLR(optimizer, factor), train.unfold(0, LENGTH + 1, 1)
    start = time.perf_counter()
    for _ in range(STEPS):
        loss(windows[torch.randint(len(windows), (BATCH,))]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        windows = held_out.unfold(0, LENGTH + 1, LENGTH)
        val_loss = sum(loss(batch).item() * len(batch) for batch in windows.split(64)) / len(windows)
    parameters = model.num_parameters()
    return {"parameters": parameters, "tokens": STEPS * BATCH * LENGTH, "val_loss": val_loss, "seconds": seconds}


def ours(path: Path, threads: int, *settings: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mhc.cli", "train", f"data.path='{path}'", f"run_dir='{folder}'", *settings]
        quiet = ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "trainer.val_check_interval=null"]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        subprocess.run([*command, *quiet], env=environment, stdout=subprocess.DEVNULL, check=True)
        return json.loads(Path(folder, "summary.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--only", choices=EXPERIMENTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    baseline = gpt2(args.path.read_bytes(), args.seed)

    def show(name: str, run: dict[str, float]) -> None:
        figures = f"{run['parameters']:,} | {run['tokens']:,} | {run['val_loss']:.3f} | {run['seconds']:.1f}"
        print(f"| {name} | {figures} | {run['seconds'] / baseline['seconds']:.2f} |", flush=True)

    print("| Arm | Parameters | Tokens | Validation loss | Seconds | Of GPT-2's time |\n" + "|---" * 6 + "|")
    show("GPT-2", baseline)
    for experiment in [args.only] if args.only else EXPERIMENTS:
        for connection in ("mhc", "residual"):
            settings = f"experiment={experiment}", f"model.connection={connection}", f"seed={args.seed}"
            show(f"`{experiment}`, {connection}", ours(args.path, args.threads, *settings))


if __name__ == "__main__":
    main()
