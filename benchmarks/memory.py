"""What the layers keep for backward, as a multiple of their input.

Run as a program, it prints how much one pass through a stack of connections adds to the process's peak memory.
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
    yield "connection", {"ours": kept(connection, streams), "peer": kept(V4Connection(connection), streams)}
    moe, x = mhc.MoE(512, 256, 64, 8, quant="int8"), torch.randn(1, tokens, 512, device=device, requires_grad=True)
    yield "int8 MoE, top 8 of 64", {"ours": kept(moe, x), "peer": kept(qwen3_moe(moe, "grouped_mm"), x)}
    arms = {"recompute": True, "without": False}
    yield "24 connections", {name: kept(stack(on), streams) for name, on in arms.items()}
    if device.type == "cpu":
        peaks = {name: float(subprocess.check_output([sys.executable, __file__, name])) for name in arms}
        yield "24 connections, growth of the process's peak", peaks


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # On Linux, ru_maxrss starts at the parent's.
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    layers, inputs = stack(sys.argv[1] == "recompute"), torch.randn(PEAK_SHAPE, requires_grad=True)
    layers(inputs[:1]).sum().backward()  # Loads the kernels.
    before = peak_bytes()
    layers(inputs).backward(inputs.detach())
    print((peak_bytes() - before) / inputs.nbytes)
