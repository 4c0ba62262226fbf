"""Meeting the other ranks."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from mhc.training.hardware import Hardware
from mhc.training.launch.watchdog import Watchdog

BACKENDS = {"cuda": "nccl", "npu": "hccl"}
TIMEOUT = timedelta(minutes=30)  # of a collective, for a rank that is alive and stuck


@contextmanager
def ranks_together(hardware: Hardware) -> Iterator[list[Callback]]:
    """Meet the other ranks; within the block, a failure of one ends them all. Yields callbacks for the Trainer."""
    if hardware.world_size == 1:
        yield []
        return
    local_rank = int(os.environ["LOCAL_RANK"])
    device = hardware.local_devices[local_rank]
    hardware.accelerator.setup_device(device)  # Collectives of Python objects use the current device.
    if not dist.is_initialized():  # A sweep's jobs share one process group.
        node = int(os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK", "0"))
        dist.init_process_group(
            BACKENDS.get(hardware.name, "gloo"),
            rank=int(os.environ.get("RANK", node * len(hardware.local_devices) + local_rank)),
            world_size=hardware.world_size,
            timeout=TIMEOUT,
            # A group bound to its device makes subgroups by splitting, which only NCCL offers.
            device_id=device if hardware.name == "cuda" else None,
        )
        atexit.register(_leave)
    with Watchdog("127.0.0.1" if hardware.num_nodes == 1 else os.environ["MASTER_ADDR"]) as watchdog:
        yield [_ReportAtOnce(watchdog)]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class _ReportAtOnce(Callback):
    """Lightning tears the device down before it raises, which can block on a collective that will never end."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.watchdog.report(exception)
