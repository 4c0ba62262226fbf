"""What quantising the exchange costs in validation loss: a small byte-level model, with experts over all ranks.

    torchrun --standalone --nproc-per-node 2 benchmarks/exchange_loss.py TEXT

For one seed, every exchange starts from the same weights and sees the same batches, so gaps are taken seed by seed.
"""

import argparse
import math
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.nn import functional as F

import mhc
from mhc import data
from mhc.errors import UsageError
from mhc.parallel import shard_model

EXCHANGES = {"none": ("none", False), "int8 dispatch": ("int8", False), "int8 everywhere": ("int8", True)}
FP8 = {"fp8 dispatch": ("fp8", False), "fp8 everywhere": ("fp8", True)}


def cross_entropy(model, batch, reduction):
    inputs, targets = (part.to(model.embedding.weight.device) for part in batch)
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction=reduction)


def train(tokens, quant, everywhere, seed, args):
    torch.manual_seed(seed)
    model = mhc.models.Transformer(dim=args.dim, layers=args.layers, heads=2, hidden_dim=args.dim, quant=quant)
    shard_model(model, dist.get_world_size(), quantize_all=everywhere)
    fused = model.embedding.weight.device.type in ("cpu", "cuda")
    optimizer = torch.optim.AdamW(mhc.param_groups(model, 0.1), args.lr, (0.9, 0.95), fused=fused or None)
    rows = slice(dist.get_rank(), None, dist.get_world_size())
    for step in range(args.steps):
        for group in optimizer.param_groups:  # A tenth of the steps warm up; then a cosine falls to 0.
            warm = min(1, 10 * (step + 1) / args.steps)
            group["lr"] = args.lr * warm * (1 + math.cos(math.pi * step / args.steps)) / 2
        batch = data.training_batch(
            tokens, seed=seed, step=step, batch_size=args.batch_size, seq_len=args.seq_len, rows=rows
        )
        (cross_entropy(model, batch, "mean") + mhc.aux_loss(model)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mhc.update_balance(model)
    return model


@torch.no_grad()
def validation_loss(model, tokens, seq_len):
    """Nats per token over all of `tokens`, through the same exchange as in training."""
    model.eval()
    rank, ranks, total = dist.get_rank(), dist.get_world_size(), 0
    for first in range(0, data.validation_windows(tokens, seq_len), 32 * ranks):
        batch = data.validation_batch(tokens, range(first + rank, first + 32 * ranks, ranks), seq_len)
        total += cross_entropy(model, batch, "sum")
    dist.all_reduce(total)
    return float(total) / (len(tokens) - 1)


def print_table(losses):
    print("\n| exchange | validation loss | standard deviation | gap to none | gap by seed |\n|---|---|---|---|---|")
    for name, values in losses.items():
        gaps = [100 * (value / plain - 1) for value, plain in zip(values, losses["none"], strict=True)]
        spread = statistics.stdev(values) if len(values) > 1 else math.nan
        by_seed = ", ".join(f"{gap:+.2f}%" for gap in gaps)
        print(f"| {name} | {statistics.mean(values):.4f} | {spread:.4f} | {statistics.mean(gaps):+.2f}% | {by_seed} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", help="a file, folder or glob; its last tenth is held out")
    defaults = {"seeds": 3, "steps": 200, "dim": 64, "layers": 2, "batch-size": 16, "seq-len": 64, "lr": 5e-3}
    for option, default in defaults.items():
        parser.add_argument(f"--{option}", type=type(default), default=default, help=f"default: {default}")
    parser.add_argument("--fp8", action="store_true", help="also run both fp8 exchanges")
    args = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks < 2 or args.batch_size % ranks:
        parser.error("start this with torchrun, on 2 ranks or more that divide --batch-size")
    try:
        corpus = data.prepare(args.text, data.load_tokenizer("bytes"), progress=False)
        training, held_out = data.split(corpus.tokens, 0.1, args.seq_len)
    except UsageError as error:
        parser.error(str(error))
    dist.init_process_group()

    exchanges = EXCHANGES | FP8 if args.fp8 else EXCHANGES
    losses = {name: [] for name in exchanges}
    for seed in range(args.seeds):
        for name, settings in exchanges.items():
            start = time.perf_counter()
            losses[name].append(validation_loss(train(training, *settings, seed, args), held_out, args.seq_len))
            if dist.get_rank() == 0:
                print(f"seed {seed}, {name}: {losses[name][-1]:.4f} in {time.perf_counter() - start:.0f} s", flush=True)
    if dist.get_rank() == 0:
        print(f"\n{ranks} ranks, {vars(args)}")
        print_table(losses)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
