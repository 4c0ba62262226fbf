"""What the layers keep for backward, as a multiple of their input.

Run as a program, it prints how much the loss, or a stack of connections, adds to the process's peak memory.
"""

import resource
import subprocess
import sys
from collections.abc import Iterator

import torch
from measure import kept_bytes
from peers import V4Connection, qwen3_moe
from torch import Tensor, nn

import mhc
from mhc.ops.cross_entropy import linear_cross_entropy

# At 32 MiB and up, the C library hands freed memory straight back, so the peak shows what was alive at once.
PEAK_SHAPE = (8192, 4, 256)


def stack(recompute: bool) -> mhc.HyperSequential:
    connections = (mhc.HyperConnection(256, nn.Identity(), layer_index=index) for index in range(24))
    return mhc.HyperSequential(*connections, recompute=recompute)


def kept(layer: nn.Module, x: Tensor) -> float:
    return kept_bytes(lambda: layer.to(x.device)(x), layer.to(x.device).parameters()) / x.nbytes


def multiples(device: torch.device, tokens: int) -> Iterator[tuple[str, dict[str, float]]]:
    streams = torch.randn(1, tokens, 4, 256, device=device, requires_grad=True)
    connection = mhc.HyperConnection(256, nn.Identity())
    yield "connection", {"ours": kept(connection, streams), "transformers": kept(V4Connection(connection), streams)}
    moe, x = mhc.MoE(512, 256, 64, 8, quant="int8"), torch.randn(1, tokens, 512, device=device, requires_grad=True)
    yield "int8 MoE, top 8 of 64", {"ours": kept(moe, x), "transformers": kept(qwen3_moe(moe, "grouped_mm"), x)}
    arms = {"recompute": True, "without": False}
    yield "24 connections", {name: kept(stack(on), streams) for name, on in arms.items()}
    if device.type == "cpu":
        peaks = {name: in_a_new_process(name) for name in arms}
        yield "24 connections, growth of the process's peak", peaks


def in_a_new_process(name: str) -> float:
    return float(subprocess.check_output([sys.executable, __file__, name]))


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # On Linux, ru_maxrss starts at the parent's.
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def stack_peak(recompute: bool) -> float:
    layers, inputs = stack(recompute), torch.randn(PEAK_SHAPE, requires_grad=True)
    layers(inputs[:1]).sum().backward()  # Loads the kernels.
    before = peak_bytes()
    layers(inputs).backward(inputs.detach())
    return (peak_bytes() - before) / inputs.nbytes


def loss_peak(tokens: int = 4096, vocab: int = 100_000, dim: int = 256) -> float:
    """The head's weight and gradient aside, as a share of the fp32 logits."""
    x, weight = torch.randn(tokens, dim, requires_grad=True), torch.randn(vocab, dim, requires_grad=True)
    linear_cross_entropy(x[:1], weight[:9], torch.zeros(1, dtype=torch.int64))
    before = peak_bytes()
    linear_cross_entropy(x, weight, torch.randint(vocab, (tokens,))).backward()
    return (peak_bytes() - before - weight.nbytes) / (4 * tokens * vocab)


if __name__ == "__main__":
    print(loss_peak() if sys.argv[1] == "loss" else stack_peak(sys.argv[1] == "recompute"))
