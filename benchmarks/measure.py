"""Measuring: arms timed in turns, bytes kept for backward, and the machine's own limits."""

import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

import mhc

Work = Callable[[], object]


def best_seconds(arms: dict[str, Work], device: torch.device, turns: int = 11, seconds: float = 0) -> dict[str, float]:
    """Each arm's best time. They take turns, after two to warm up, so that a slow spell hits all alike.

    Short work gets more turns, until they add up to `seconds`: a few of them could all fall within one such spell.
    """
    synchronize = torch.get_device_module(device).synchronize
    times: dict[str, list[float]] = {name: [] for name in arms}
    while any(len(each) < 2 + turns for each in times.values()) or sum(sum(t[2:]) for t in times.values()) < seconds:
        for name, work in arms.items():
            synchronize()
            start = time.perf_counter()
            work()
            synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: min(each[2:]) for name, each in times.items()}


def forward_backward(layer: nn.Module, x: Tensor, extra_loss: Callable[[nn.Module], Tensor] | None = None) -> Work:
    """One pass each way, with a random upstream gradient, to the input and all parameters."""
    x = x.detach().requires_grad_(x.is_floating_point())
    leaves = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    upstream = torch.randn_like(layer(x), memory_format=torch.contiguous_format)
    upstream = upstream if upstream.ndim else None  # A loss.

    def work() -> object:
        outputs = [layer(x), *([extra_loss(layer)] if extra_loss else [])]
        return torch.autograd.grad(outputs, leaves, [upstream, None][: len(outputs)], allow_unused=True)

    return work


def kept_bytes(work: Work, excluded: Iterable[Tensor]) -> int:
    """The bytes that autograd keeps for backward while the work runs, but for the excluded tensors."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    skipped = {tensor.untyped_storage().data_ptr() for tensor in excluded}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in skipped)


def bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in a copy far larger than the caches."""
    source, target = torch.ones(2**26, device=device), torch.ones(2**26, device=device)
    return 2 * source.nbytes / best_seconds({"copy": lambda: target.copy_(source)}, device)["copy"]


def flop_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s in one large matmul, by PyTorch or by our own kernel, whichever is faster."""
    size = 1536 if device.type == "cpu" else 8192
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    counts = torch.tensor([size], device=device)
    arms = {"torch": lambda: torch.mm(a, b, out=out), "ours": lambda: mhc.ops.grouped_linear(a, b[None], counts)}
    return 2 * size**3 / min(best_seconds(arms, device, turns=7).values())
