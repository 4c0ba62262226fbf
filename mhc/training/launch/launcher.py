"""Starting one node's ranks for `trainer.devices=N`, with torch's elastic launcher.

Lightning's launcher repeats the command line, so each of its ranks would run a whole sweep again. Here the
ranks get one job's settings in a file, and leave their outcomes beside it.
"""

import gc
import json
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, ProcessFailure, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from mhc.config import Config
from mhc.errors import UsageError
from mhc.training.launch.cluster import started_as_a_rank
from mhc.training.launch.worker import SETTINGS_FILE, outcome_file
from mhc.training.ranks import Interrupted, RunStopped

__all__ = ["launch", "started_as_a_rank"]


def launch(config: Config, devices: int, nodes: int) -> dict[str, Any]:
    """Run the job in `devices` new processes, and return its summary or raise what stopped it."""
    with tempfile.TemporaryDirectory(prefix="mhc-") as name:
        folder = Path(name)
        (folder / SETTINGS_FILE).write_text(json.dumps(config.to_dict()))
        stop = _run_ranks(folder, devices, nodes)
        gc.collect()  # The launcher's store holds its port until it is collected, and a sweep's next job needs it.
        answered = [path for rank in range(devices) if (path := outcome_file(folder, rank)).exists()]
        outcome = json.loads(answered[0].read_text()) if answered else {}
    if "error" in outcome:
        raise Interrupted(outcome["error"], outcome["signal"]) if outcome["signal"] else RunStopped(outcome["error"])
    if stop is not None:
        raise stop
    return outcome["summary"]


def _run_ranks(folder: Path, devices: int, nodes: int) -> RunStopped | None:
    """Returns what cut the ranks short, if anything did."""
    endpoint, node = _rendezvous(nodes)
    try:
        with _launcher_settings(devices):
            settings = LaunchConfig(
                min_nodes=nodes,
                max_nodes=nodes,
                nproc_per_node=devices,
                run_id="mhc",
                rdzv_backend="static",
                rdzv_endpoint=endpoint,
                rdzv_configs={"rank": node},
                max_restarts=0,
                logs_specs=DefaultLogsSpecs(str(folder)),
                signals_to_handle="SIGTERM,SIGINT",  # With SIGHUP too, it would undo nohup.
            )
            elastic_launch(settings, sys.executable)(
                "-P", "-m", "mhc.training.launch.worker", str(folder), str(os.getpid())
            )
    except SignalException as stop:
        return Interrupted("a signal ended the ranks outside of a training step", int(stop.sigval))
    except ChildFailedError as error:
        return RunStopped(f"{_cause(list(error.failures.values()))}. resume=auto goes on from the last checkpoint")
    return None


def _cause(failures: list[ProcessFailure]) -> str:
    """The ranks that follow a failed one exit with 1, or on the launcher's SIGTERM."""
    for failure in failures:
        if failure.exitcode not in (1, -signal.SIGTERM):
            status = failure.exitcode
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            return f"rank {failure.local_rank} of this node {how}, so the others were stopped"
    return "the ranks have stopped on the error above"


def _rendezvous(nodes: int) -> tuple[str, int]:
    """Where the nodes meet, and this one's number."""
    if nodes == 1:
        return f"127.0.0.1:{find_free_network_port()}", 0
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]:
        raise UsageError(f"trainer.num_nodes={nodes} needs {', '.join(missing)} set on every node, or torchrun or srun")
    host = os.environ["MASTER_ADDR"]
    return f"{f'[{host}]' if ':' in host else host}:{os.environ['MASTER_PORT']}", int(os.environ["NODE_RANK"])


@contextmanager
def _launcher_settings(devices: int) -> Iterator[None]:
    """The environment that the ranks inherit. Afterwards, put back what the launcher changes for good."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // devices)),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "86400",  # After a signal, the ranks may take long to save.
    }
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, defaults | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.getsignal(number))
        for name in ("multiprocessing.api", "agent.server.api"):  # We say ourselves why the ranks have ended.
            logger = logging.getLogger(f"torch.distributed.elastic.{name}")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
