"""Finding this process's place among the ranks, from torchrun's variables or SLURM's, and meeting the others."""

import atexit
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer

from mhc.errors import UsageError
from mhc.training.hardware import Hardware
from mhc.training.launch.watchdog import Watchdog

BACKENDS = {"cuda": "nccl", "npu": "hccl"}
TIMEOUT = timedelta(minutes=30)  # of a collective, for a rank that is alive and stuck
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers the steps of salloc's shell and of the batch script from here.


def started_as_a_rank() -> bool:
    """Whether `launch`, torchrun, or srun with several tasks, has started this process."""
    return "LOCAL_RANK" in os.environ or _srun_tasks(os.environ) > 1


def adopt_slurm_ranks() -> None:
    """Make a task of srun look like a rank of torchrun, to us and to Lightning."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        os.environ.update(torchrun_variables(os.environ))


def torchrun_variables(slurm: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would tell this task of srun; nothing unless it is one of several."""
    tasks = _srun_tasks(slurm)
    if tasks == 1:
        return {}
    nodes = int(slurm.get("SLURM_STEP_NUM_NODES") or slurm.get("SLURM_NNODES", "1"))
    node, local_rank = int(slurm.get("SLURM_NODEID", "0")), int(slurm["SLURM_LOCALID"])
    spread = slurm.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 8(x2),4
    if tasks % nodes or len(set(re.findall(r"(?:^|,)(\d+)", spread))) > 1:
        raise UsageError(f"srun spread {tasks} tasks unevenly over {nodes} nodes: give it --ntasks-per-node")
    per_node = tasks // nodes
    rank = node * per_node + local_rank  # Neighbours share a node, whatever srun's --distribution.
    if _has_own_devices(slurm, per_node):  # Its first is device 0, as if it had the node to itself.
        node, local_rank, per_node = rank, 0, 1
    hosts = slurm.get("SLURM_STEP_NODELIST") or slurm.get("SLURM_NODELIST", "127.0.0.1")
    first_host = "127.0.0.1" if nodes == 1 else SLURMEnvironment.resolve_root_node_address(hosts)
    # The same on every task, and different for jobs and steps that share a node.
    port = 15000 + (int(slurm.get("SLURM_JOB_ID", "0")) + 997 * int(slurm.get("SLURM_STEP_ID", "0"))) % 10000
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(per_node),
        "GROUP_RANK": str(node),
        "MASTER_ADDR": slurm.get("MASTER_ADDR", first_host),
        "MASTER_PORT": slurm.get("MASTER_PORT", str(port)),
        "TORCHELASTIC_RUN_ID": "srun",
    }


def _has_own_devices(slurm: Mapping[str, str], per_node: int) -> bool:
    """Whether srun hides the other tasks' devices. Several options do, and `--gpu-bind=none` undoes them."""
    bound = bool(slurm.get("SLURM_GPUS_PER_TASK"))
    for name in VISIBLE_DEVICES:
        if seen := re.findall(r"[^,]+", slurm.get(name, "")):
            return len(seen) < per_node and (bound or len(seen) == 1)
    return bound


def _srun_tasks(slurm: Mapping[str, str]) -> int:
    """A batch script and an interactive shell also have SLURM_NTASKS, but run once."""
    name = slurm.get("SLURM_JOB_NAME")
    if "SLURM_STEP_ID" in slurm:
        shell = int(slurm["SLURM_STEP_ID"]) >= FIRST_SPECIAL_STEP or (name == "bash" and "SLURM_PTY_PORT" in slurm)
    else:
        shell = slurm.get("ENVIRONMENT") == "BATCH" or name in ("bash", "interactive") or "SLURM_LOCALID" not in slurm
    return 1 if shell else int(slurm.get("SLURM_STEP_NUM_TASKS") or slurm.get("SLURM_NTASKS", "1"))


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
