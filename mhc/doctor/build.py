"""Building a GPU's kernels on all cores at once, so that the steps find them in Triton's cache.

Each process makes the first use of some ops and layers, as a user's program would. That also times their tiles, on a
GPU that the others share. So those choices go to a scratch folder, and the steps time the tiles again, alone.
"""

import contextlib
import functools
import os
import queue
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from mhc.doctor.steps import OK, Outcome, Step, Worker
from mhc.doctor.timing import Work

MOST_PROCESSES = 16
GIB_EACH = 4  # of the GPU's memory, for a process's context and the inputs that it tunes on
CORE_SECONDS = 1920  # after which the steps build what is left: two minutes on 16 cores


def processes(device: torch.device) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    room = torch.cuda.get_device_properties(device).total_memory // (GIB_EACH << 30)
    return max(1, min(cores, room, MOST_PROCESSES))


def build(uses: Sequence[Work], device: torch.device, count: int) -> Outcome:
    """In `count` processes. It cannot fail: what does so here is reported by the step that checks it."""
    waiting, deadline = queue.SimpleQueue[Work](), time.monotonic() + CORE_SECONDS / count
    for use in uses:
        waiting.put(use)

    def serve(worker: Worker) -> int:
        built = 0
        with contextlib.closing(worker), contextlib.suppress(queue.Empty, TimeoutError):
            while (left := deadline - time.monotonic()) > 0:
                step = Step("", functools.partial(_first_use, waiting.get_nowait()))
                built += worker.perform(step, left).status == OK
        return built

    with tempfile.TemporaryDirectory(prefix="mhc-doctor-") as scratch, ThreadPoolExecutor(count) as threads:
        workers = [Worker(device, {"MHC_CACHE_DIR": scratch}) for _ in range(count)]
        try:
            built = sum(threads.map(serve, workers))
        finally:  # After Ctrl-C, the threads must not go on.
            deadline = 0
            for worker in workers:
                worker.kill()
    return Outcome(OK, f"for {built} of {len(uses)} ops and layers, in {count} processes")


def _first_use(use: Work) -> str:
    use()
    torch.cuda.empty_cache()
    return ""
