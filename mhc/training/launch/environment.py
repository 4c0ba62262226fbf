"""This process's place among the ranks, from what torchrun, SLURM or a Kubernetes operator put in its environment.

Each is translated into torchrun's variables, which we and Lightning then read.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mhc.errors import UsageError

STARTER = "TORCHELASTIC_RUN_ID"  # Whoever sets this has started all the ranks.
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers the steps of salloc's shell and of the batch script from here.


def adopt_pod() -> None:
    """MindCluster starts one process in each pod, with the pod's devices as LOCAL_RANK=0,1,... and its number as RANK.

    That process is a node and no rank. Call this before importing Lightning, which takes LOCAL_RANK for a number.
    """
    if "LOCAL_RANK" in os.environ and not os.environ["LOCAL_RANK"].strip().isdecimal():
        devices = len(re.findall(r"\d+", os.environ.pop("LOCAL_RANK")))
        os.environ.setdefault("NODE_RANK", os.environ.pop("RANK", "0"))
        if devices and (ranks := int(os.environ.pop("WORLD_SIZE", "0"))) > devices:
            os.environ["GROUP_WORLD_SIZE"] = str(ranks // devices)


def adopt_ranks() -> None:
    """Make a task of srun, or a rank that another launcher has numbered, look like a rank of torchrun."""
    if STARTER not in os.environ:
        os.environ.update(torchrun_variables(os.environ) or _numbered_rank(os.environ))


def started_as_a_rank() -> bool:
    """Whether something else starts the other ranks. Call `adopt_ranks` first."""
    return all(name in os.environ for name in ("LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def counts(devices: Any, num_nodes: int) -> tuple[Any, int]:
    """`trainer.devices` and `trainer.num_nodes`, unless what started this process has counted otherwise."""
    if STARTER not in os.environ or "LOCAL_WORLD_SIZE" not in os.environ:
        pods = int(os.environ.get("GROUP_WORLD_SIZE", num_nodes))
        if num_nodes not in (1, pods):
            raise UsageError(f"this job has {pods} pods, but trainer.num_nodes={num_nodes}: leave it out")
        return devices, pods
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // local
    count = len(devices) if isinstance(devices, list) else devices
    if count not in (1, -1, "auto", local) or num_nodes not in (1, nodes):
        starter = {"srun": "srun", "cluster": "the cluster"}.get(os.environ[STARTER], "torchrun")
        raise UsageError(
            f"{starter} started {local} ranks on each of {nodes} nodes, but trainer.devices={devices} and "
            f"trainer.num_nodes={num_nodes}: leave both out, or make them agree"
        )
    return devices if count == local else local, nodes


def rank_variables(starter: str, node: int, nodes: int, local_rank: int, per_node: int) -> dict[str, str]:
    """What torchrun tells a rank, but for the address. Neighbouring ranks share a node."""
    return {
        "RANK": str(node * per_node + local_rank),
        "WORLD_SIZE": str(nodes * per_node),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(per_node),
        "GROUP_RANK": str(node),
        STARTER: starter,
    }


def _numbered_rank(variables: Mapping[str, str]) -> dict[str, str]:
    """For a pod with one device, which MindCluster gives a plain LOCAL_RANK=0."""
    alone = (variables.get("LOCAL_RANK"), variables.get("LOCAL_WORLD_SIZE")) == ("0", "1")
    if not (alone and "RANK" in variables and "MASTER_ADDR" in variables and int(variables.get("WORLD_SIZE", 1)) > 1):
        return {}
    return rank_variables("cluster", int(variables["RANK"]), int(variables["WORLD_SIZE"]), 0, 1)


def torchrun_variables(slurm: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would tell this task of srun; nothing unless it is one of several."""
    tasks = 1 if _runs_once(slurm) else int(slurm.get("SLURM_STEP_NUM_TASKS") or slurm.get("SLURM_NTASKS", "1"))
    if tasks == 1:
        return {}
    from lightning.fabric.plugins.environments import SLURMEnvironment  # Not before `adopt_pod`.

    nodes = int(slurm.get("SLURM_STEP_NUM_NODES") or slurm.get("SLURM_NNODES", "1"))
    node, local_rank = int(slurm.get("SLURM_NODEID", "0")), int(slurm["SLURM_LOCALID"])
    spread = slurm.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 8(x2),4
    if tasks % nodes or len(set(re.findall(r"(?:^|,)(\d+)", spread))) > 1:
        raise UsageError(f"srun spread {tasks} tasks unevenly over {nodes} nodes: give it --ntasks-per-node")
    per_node = tasks // nodes
    if _has_own_devices(slurm, per_node):  # Its first is device 0, as if it had the node to itself.
        node, local_rank, per_node = node * per_node + local_rank, 0, 1
    hosts = slurm.get("SLURM_STEP_NODELIST") or slurm.get("SLURM_NODELIST", "127.0.0.1")
    first_host = "127.0.0.1" if nodes == 1 else SLURMEnvironment.resolve_root_node_address(hosts)
    # The same on every task, and different for jobs and steps that share a node.
    port = 15000 + (int(slurm.get("SLURM_JOB_ID", "0")) + 997 * int(slurm.get("SLURM_STEP_ID", "0"))) % 10000
    return rank_variables("srun", node, tasks // per_node, local_rank, per_node) | {
        "MASTER_ADDR": slurm.get("MASTER_ADDR", first_host),
        "MASTER_PORT": slurm.get("MASTER_PORT", str(port)),
    }


def _has_own_devices(slurm: Mapping[str, str], per_node: int) -> bool:
    """Whether srun hides the other tasks' devices. Several options do, and `--gpu-bind=none` undoes them."""
    bound = bool(slurm.get("SLURM_GPUS_PER_TASK"))
    for name in VISIBLE_DEVICES:
        if seen := re.findall(r"[^,]+", slurm.get(name, "")):
            return len(seen) < per_node and (bound or len(seen) == 1)
    return bound


def _runs_once(slurm: Mapping[str, str]) -> bool:
    """A batch script and an interactive shell also have SLURM_NTASKS, but no other task runs their commands."""
    if "SLURM_STEP_ID" in slurm:
        return int(slurm["SLURM_STEP_ID"]) >= FIRST_SPECIAL_STEP or _typed_in_a_shell(slurm)
    named = slurm.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return named or slurm.get("ENVIRONMENT") == "BATCH" or "SLURM_LOCALID" not in slurm or _typed_in_a_shell(slurm)


def _typed_in_a_shell(slurm: Mapping[str, str]) -> bool:
    """Whether the task that `srun --pty` gave its terminal, which is the first, has started this process."""
    task = slurm.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in slurm or slurm.get("SLURM_PROCID", "0") != "0" or task == str(os.getpid()):
        return False
    with suppress(OSError):  # The tasks of an srun typed in that shell inherit the variable, but read from a pipe.
        return not Path(f"/proc/{task}/fd/0").is_fifo()
    return True
