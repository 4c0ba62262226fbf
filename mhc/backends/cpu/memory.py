"""Memory for large outputs. Faulting in fresh pages can take longer than the kernel that fills them, so blocks are
reused once their tensors are gone. PyTorch's allocator, and the C library's, are left as they are.
"""

import contextlib
import functools
import math
import mmap
import os
import threading
import weakref

import torch
from torch import Tensor

from mhc.errors import UsageError

MIB = 2**20
# Each block's data starts at another offset, so that tensors read side by side do not share cache sets.
STAGGER, STAGGERS = 4096 + 320, 16


class Pool:
    """Blocks of memory, of which at most `most_idle` bytes wait for reuse."""

    def __init__(self, most_idle: int) -> None:
        self.most_idle = most_idle
        self.spare = most_idle // 4  # how far all blocks together may exceed the most that were ever in use
        self.idle: dict[int, mmap.mmap] = {}  # by serial number, longest idle first
        self.lent: dict[int, weakref.ref[memoryview]] = {}
        self.in_use = self.unused = self.peak = self.made = 0
        self.lock = threading.RLock()  # The garbage collector may give a block back in the middle of a call.

    def take(self, nbytes: int) -> memoryview:
        step = 2 ** (nbytes.bit_length() - 4)  # Sizes within an eighth of each other share blocks.
        size = math.ceil(nbytes / step) * step + STAGGER * STAGGERS
        with self.lock:
            serial, block = self._reused(size) or self._new(size)
            self.in_use += size
            self.peak = max(self.peak, self.in_use)
        start = serial % STAGGERS * STAGGER
        view = memoryview(block)[start : start + nbytes]
        self.lent[serial] = weakref.ref(view, lambda _: self._give_back(serial, block))
        return view

    def _reused(self, size: int) -> tuple[int, mmap.mmap] | None:
        for serial, block in reversed(self.idle.copy().items()):  # The latest may still be in cache.
            if len(block) == size and self.idle.pop(serial, None) is not None:
                self.unused -= size
                return serial, block
        return None

    def _new(self, size: int) -> tuple[int, mmap.mmap]:
        needed = self.in_use + size
        # Blocks of sizes that are no longer asked for must not pile up, but a few shapes may take turns.
        self._trim(max(self.peak, needed) + self.spare - needed)
        try:
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size / MIB:,.0f} MiB for a tensor: {error.strerror}") from error
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # Only advice, which a kernel without huge pages refuses.
                block.madvise(mmap.MADV_HUGEPAGE)
        self.made += 1
        return self.made, block

    def _give_back(self, serial: int, block: mmap.mmap) -> None:
        with self.lock:
            del self.lent[serial]
            self.in_use -= len(block)
            self.unused += len(block)
            self.idle[serial] = block
            self._trim(self.most_idle)

    def _trim(self, most: int) -> None:
        while self.idle and self.unused > most:
            block = self.idle.pop(next(iter(self.idle.copy()), 0), b"")
            self.unused -= len(block)


@functools.cache
def pool() -> Pool:
    setting = os.environ.get("MHC_POOL_MB") or "1024"
    if not setting.isdecimal():
        raise UsageError(f"MHC_POOL_MB must be a whole number of MiB, or 0 for no pool, not {setting!r}")
    return Pool(int(setting) * MIB)


def release() -> None:
    """Start a new pool. The old one's blocks go back to the system once its last tensor is gone."""
    pool.cache_clear()


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, of its shape by default, from the pool if it is large."""
    shape, dtype = shape or like.shape, dtype or like.dtype
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < MIB or not pool().most_idle:
        return like.new_empty(shape, dtype=dtype)
    return torch.frombuffer(pool().take(nbytes), dtype=dtype).view(shape)
