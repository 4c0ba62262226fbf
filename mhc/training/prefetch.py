"""Making batches on another thread, in memory from which a GPU copies them while the host goes on."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from mhc.data.batches import Batch

T = TypeVar("T")


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """`items`, each made while the one before is in use. An error is raised here, when its item's turn comes."""
    worker = ThreadPoolExecutor(1, "mhc-prefetch")
    try:
        coming = worker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = worker.submit(next, items, None)
            yield item
    finally:
        worker.shutdown(wait=False, cancel_futures=True)  # The garbage collector may run this on the worker itself.


def pinned(batch: Batch, device: torch.device) -> Batch:
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):  # A new thread starts on GPU 0, whatever the rank.
        return Batch._make(None if part is None else part.pin_memory() for part in batch)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """torch keeps pinned memory from reuse until the copy is done."""
    return Batch._make(None if part is None else part.to(device, non_blocking=device.type == "cuda") for part in batch)
