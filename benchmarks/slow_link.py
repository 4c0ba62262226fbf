"""Time one expert-parallel MoE layer, forward and backward, on two ranks joined by a slowed link.

    python benchmarks/slow_link.py

The ranks run in a network namespace of their own, whose loopback `tc` slows, so the machine's interfaces are not
touched. It needs Linux, `unshare`, `ip` and `tc`. The rate is set so that the bytes of "int8 everywhere" take
--wire of its unchunked step on the free link. "Shown" is the part of an exchange's time on the wire that its step
has gained over that exchange, unchunked, on the free link.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import mhc
from mhc.parallel import shard_model

EXCHANGES = {"fp32": ("none", False), "int8 dispatch": ("int8", False), "int8 everywhere": ("int8", True)}
OUTER_NAMESPACE = "MHC_OUTER_NAMESPACE"


def namespace():
    return os.readlink("/proc/self/ns/net")


def start_ranks():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *torchrun, *sys.argv]
    variables = {"OMP_NUM_THREADS": "1", **os.environ, "GLOO_SOCKET_IFNAME": "lo", OUTER_NAMESPACE: namespace()}
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return subprocess.run(["unshare", "--net", *as_root, *inside], env=variables).returncode


def set_rate(bytes_per_second):
    """Both directions share the rate. None frees the link."""
    assert namespace() != os.environ[OUTER_NAMESPACE], "this would slow the machine's own loopback"
    dist.barrier()
    if dist.get_rank() == 0:
        limit = f"add dev lo root tbf rate {8 * (bytes_per_second or 0):.0f}bit burst 80kb limit 64mb"
        subprocess.run(["tc", "qdisc", *(limit if bytes_per_second else "del dev lo root").split()], check=True)
    dist.barrier()


def link_bytes():
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.split()[0] == "lo:")
    return int(line.split()[1])


def step(layer, x, grad):
    """Seconds, and bytes on the link."""
    layer.zero_grad()
    dist.barrier()
    start, before = time.perf_counter(), link_bytes()
    layer(x).backward(grad)
    dist.barrier()
    return time.perf_counter() - start, link_bytes() - before


def measure(args):
    layers = {}
    for name, (quant, everywhere) in EXCHANGES.items():
        for chunks in dict.fromkeys([1, *args.chunks]):
            torch.manual_seed(0)
            layer = mhc.MoE(args.dim, args.hidden, args.experts, args.top_k, quant=quant)
            layers[name, chunks] = shard_model(layer, 2, quantize_all=everywhere, exchange_chunks=chunks)
    x, grad = torch.randn(2, args.tokens, args.dim, generator=torch.Generator().manual_seed(1 + dist.get_rank()))
    x.requires_grad_()
    sizes = {key: step(layer, x, grad)[1] for key, layer in layers.items()}  # This also warms up.
    reference = "int8 everywhere", 1
    seconds = statistics.median(step(layers[reference], x, grad)[0] for _ in range(args.rounds))
    rate = sizes[reference] / (args.wire * seconds)

    free, slowed = ({key: [] for key in layers} for _ in range(2))
    for _ in range(args.rounds):  # In turns, so that the machine's drift reaches all alike.
        for times, next_rate in ((free, rate), (slowed, None)):
            for key, layer in layers.items():
                times[key].append(step(layer, x, grad)[0])
            set_rate(next_rate)
    if dist.get_rank() > 0:
        return
    free, slowed = ({key: statistics.median(values) for key, values in times.items()} for times in (free, slowed))
    print(f"{vars(args)}, at {8 * rate / 1e6:,.0f} Mbit/s\n")
    print("| exchange | chunks | MB a step | ms, free link | ms, slowed | shown | times as fast as fp32 |")
    print("|---|---|---|---|---|---|---|")
    for (name, chunks), took in slowed.items():
        shown = (took - free[name, 1]) / (sizes[name, 1] / rate)
        cells = f"{sizes[name, chunks] / 1e6:.1f} | {1000 * free[name, chunks]:.0f} | {1000 * took:.0f} | {shown:.0%}"
        print(f"| {name} | {chunks} | {cells} | {slowed['fp32', 1] / took:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"dim": 512, "hidden": 256, "experts": 16, "top-k": 4, "tokens": 2048, "rounds": 7, "wire": 0.7}
    for option, default in sizes.items():
        parser.add_argument(f"--{option}", type=type(default), default=default, help=f"default: {default}")
    parser.add_argument("--chunks", type=int, nargs="+", default=[2, 4, 8], help="exchange_chunks (default: 2 4 8)")
    args = parser.parse_args()
    if OUTER_NAMESPACE not in os.environ:
        return start_ranks()
    dist.init_process_group("gloo")
    measure(args)
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
