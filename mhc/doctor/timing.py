"""Timing our code in turns with its baselines."""

import time
from collections.abc import Callable, Mapping, Sequence

import torch

Work = Callable[[], object]


def best_seconds(works: Sequence[Work], device: torch.device, turns: int = 7) -> list[float]:
    """Each one's best time. They take turns, so that a slow spell hits all alike."""
    synchronize, times = torch.get_device_module(device).synchronize, [float("inf")] * len(works)
    for _ in range(turns):
        for index, work in enumerate(works):
            synchronize()
            start = time.perf_counter()
            work()
            synchronize()
            times[index] = min(times[index], time.perf_counter() - start)
    return times


def ready(baselines: Mapping[str, Callable[[], Work]]) -> tuple[dict[str, Work], list[str]]:
    """Set each baseline up. Returns those that run, and a sentence on each of the others."""
    works, broken = {}, []
    for name, build in baselines.items():
        try:
            works[name] = build()
        except Exception as failure:  # That says nothing about our kernels.
            broken.append(f"{name} did not run ({type(failure).__name__}: {str(failure).strip()[:200]!r})")
    return works, broken
