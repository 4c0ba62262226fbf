"""Bytes and time of one expert-parallel MoE layer in bf16, forward and backward, against a per-slot all-to-all.

    torchrun --standalone --nproc-per-node 2 benchmarks/exchange.py

Bytes are read off the tensors that reach the collectives. The estimate for larger groups is made from them.
"""

import argparse
import math
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import mhc
from mhc.parallel import shard_model

PER_SLOT = "per slot, bf16"
EXCHANGES = {
    PER_SLOT: ("none", False),
    "per rank, bf16": ("none", False),
    "int8 dispatch": ("int8", False),
    "int8 everywhere": ("int8", True),
    "fp8 everywhere": ("fp8", True),
}
LINKS = [(8, 200), (8, 25), (64, 50), (64, 12.5)]  # devices, and GB/s that each can send
ESTIMATE_TOKENS = 8192


class Traffic(TorchDispatchMode):
    """Records `(rows, bytes)` of what this rank hands to each all-to-all, its own share included."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.c10d.alltoall_base_.default:
            self.calls.append((len(args[1]), args[1].nbytes))
        elif "c10d" in op.namespace:
            raise RuntimeError(f"{op} would move bytes that are not counted")
        return op(*args, **kwargs or {})


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.way_back = received, sent
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
        return arrived

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.way_back), None, None


class PerSlotExperts(torch.nn.Module):
    """The usual exchange: a row goes out and comes back for each of a token's experts."""

    def __init__(self, sharded):
        super().__init__()
        self.gate_up, self.down = sharded.gate_up, sharded.down

    def forward(self, x, expert_idx, weights):
        gate_up, down, ranks = self.gate_up.to_local(), self.down.to_local(), dist.get_world_size()
        out = mhc.ops.dispatch(x, expert_idx, len(self.down), check_ids=False)
        counts = torch.empty_like(out.counts)
        dist.all_to_all_single(counts, out.counts)
        sent, received = (n.view(ranks, -1).sum(1).tolist() for n in (out.counts, counts))
        rows = AllToAll.apply(out.rows, sent, received)
        ids = torch.arange(len(down), device=x.device).repeat(ranks).repeat_interleave(counts, output_size=len(rows))
        rows = mhc.ops.routed_swiglu(rows, ids[:, None], rows.new_ones(len(rows), 1), gate_up, down)
        rows = AllToAll.apply(rows, received, sent)
        return mhc.ops.combine(rows, out.dest, weights, check_dest=False)


def build(name, dim, hidden, experts, top_k):
    quant, everywhere = EXCHANGES[name]
    torch.manual_seed(0)
    layer = mhc.MoE(dim, hidden, experts, top_k, quant=quant).bfloat16()
    shard_model(layer, dist.get_world_size(), quantize_all=everywhere)
    if name == PER_SLOT:
        layer.experts, layer.dispatcher = PerSlotExperts(layer.experts), mhc.nn.Dispatcher()
    return layer


def inputs(layer, tokens):
    """This rank's tokens, and a gradient for the layer's output."""
    generator = torch.Generator().manual_seed(1 + dist.get_rank())
    x, grad = torch.randn(2, tokens, layer.dim, generator=generator).to(layer.router.bias.device, torch.bfloat16)
    return x.requires_grad_(), grad


def count(layer, tokens):
    """Rows and bytes sent for each token, forward and backward, as a mean over the ranks."""
    x, grad = inputs(layer, tokens)
    routings = []
    with layer.router.register_forward_hook(lambda *call: routings.append(call[-1])), torch.no_grad():
        layer(x)
    (routing,) = routings
    # The experts alone: the router's weights travel in the same way for every exchange.
    weights = routing.weights.detach().requires_grad_()
    with Traffic() as traffic:
        layer.dispatcher.run(layer.experts, None, x, routing.expert_idx, weights, layer.quant).backward(grad)
    first_rows = traffic.calls[1][0]  # The counts go before them.
    totals = torch.tensor([first_rows, sum(size for _, size in traffic.calls)], device=x.device)
    dist.all_reduce(totals)
    return [total / (tokens * dist.get_world_size()) for total in totals.tolist()]


def step_seconds(layer, x, grad):
    layer.zero_grad()
    dist.barrier()
    start = time.perf_counter()
    layer(x).backward(grad)
    if x.device.type != "cpu":
        torch.accelerator.synchronize()
    dist.barrier()
    return time.perf_counter() - start


def ranks_reached(devices, experts, top_k):
    """How many devices hold one of a token's experts, on average, if all choices are equally likely."""
    return devices * (1 - math.comb(experts - experts // devices, top_k) / math.comb(experts, top_k))


def print_estimate(counted, experts, top_k):
    print(f"\nEstimate, not a measurement: ms on the wire for {ESTIMATE_TOKENS} tokens a device, one layer\n")
    print("| devices | GB/s | ranks a token reaches |", " | ".join(counted), "|")
    print("|---" * (3 + len(counted)) + "|")
    for devices, speed in LINKS:
        if experts % devices == 0:
            reached, times = ranks_reached(devices, experts, top_k), []
            for name, (rows, size) in counted.items():
                leaving = ESTIMATE_TOKENS * (top_k if name == PER_SLOT else reached) * (1 - 1 / devices)
                times.append(f"{leaving * size / rows / speed / 1e6:.1f}")
            print(f"| {devices} | {speed} | {reached:.2f} |", " | ".join(times), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in {"dim": 1024, "hidden": 128, "experts": 64, "top-k": 8, "tokens": 512}.items():
        parser.add_argument(f"--{option}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--rounds", type=int, default=7, help="timed steps of each exchange; 0 only counts bytes")
    args = parser.parse_args()
    if "RANK" not in os.environ or int(os.environ["WORLD_SIZE"]) < 2:
        parser.error("start this with torchrun, on 2 ranks or more")
    dist.init_process_group()

    layers = {name: build(name, args.dim, args.hidden, args.experts, args.top_k) for name in EXCHANGES}
    counted = {name: count(layer, args.tokens) for name, layer in layers.items()}
    x, grad = inputs(layers[PER_SLOT], args.tokens)
    times = {name: [] for name in layers}
    for _ in range(args.rounds + 1 if args.rounds else 0):  # In turns; the first round warms up.
        for name, layer in layers.items():
            times[name].append(step_seconds(layer, x, grad))

    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks on {x.device.type}, {vars(args)}\n")
        print("| exchange | rows a token | bytes a token | times fewer | ms a step | of per rank, bf16 |")
        print("|---|---|---|---|---|---|")
        for name, (rows, size) in counted.items():
            timing = "- | -"
            if args.rounds:
                seconds, plain = (statistics.median(times[key][1:]) for key in (name, "per rank, bf16"))
                timing = f"{1000 * seconds:.1f} | {seconds / plain:.2f}"
            print(f"| {name} | {rows:.2f} | {size:,.0f} | {counted[PER_SLOT][1] / size:.2f} | {timing} |")
        print_estimate(counted, args.experts, args.top_k)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
