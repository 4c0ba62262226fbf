"""Starting one node's ranks for `trainer.devices=N`, and seeing them end together.

Lightning's own launcher repeats the command line, so each of its ranks would run a whole sweep again, and
they outlive a killed rank 0. Here a rank gets one job's settings over a socket, and answers with the outcome.
Either side knows that the other has died when the socket closes.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import torch
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from mhc.errors import UsageError
from mhc.training.ranks import Interrupted, RunStopped
from mhc.training.settings import Config

EXIT_SECONDS = 30  # for ranks that have answered to close their connections


def started_as_a_rank() -> bool:
    """Whether `launch`, torchrun, or srun with a task for each device, has started this process."""
    by_srun = SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1
    return by_srun or "LOCAL_RANK" in os.environ


def launch(config: Config, devices: int, nodes: int) -> dict[str, Any]:
    """Run the job in `devices` new processes, and return its summary or raise what stopped it."""
    ranks: dict[Connection, subprocess.Popen] = {}
    signals: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        signals.append(number)
        for process in ranks.values():
            process.send_signal(number)

    with ExitStack() as stack:
        for environment in _environments(devices, nodes):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-m", "mhc.training.worker"]
                ranks[ours] = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)
            stack.callback(ranks[ours].wait)
            stack.callback(ranks[ours].kill)
            stack.enter_context(ours).send_bytes(json.dumps(config).encode())
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        try:
            outcome = _outcome(ranks)
        except RunStopped:
            if signals:
                raise Interrupted("a signal ended the ranks outside of a training step", signals[0]) from None
            raise
    if "error" in outcome:
        raise Interrupted(outcome["error"], outcome["signal"]) if outcome["signal"] else RunStopped(outcome["error"])
    return outcome["summary"]


def _outcome(ranks: dict[Connection, subprocess.Popen]) -> dict[str, Any]:
    """Wait for every rank's answer, but no longer once a rank has failed on its own."""
    waiting = list(ranks)
    while waiting:
        ready = wait(waiting)
        for connection in [connection for connection in waiting if connection in ready]:
            waiting.remove(connection)
            try:
                outcome = json.loads(connection.recv_bytes())
            except (EOFError, ConnectionError):
                status = ranks[connection].wait()
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise RunStopped(
                    f"rank {list(ranks).index(connection)} of this node {how}, so the others were stopped. "
                    "resume=auto goes on from the run's last checkpoint"
                ) from None
            if outcome.get("alone"):
                return outcome
    for process in ranks.values():
        with suppress(subprocess.TimeoutExpired):  # Its work is done: it is killed on the way out.
            process.wait(EXIT_SECONDS)
    return outcome


def _environments(devices: int, nodes: int) -> list[dict[str, str]]:
    """For each rank of this node, the variables that torchrun would give it."""
    if nodes == 1:
        node, meeting = 0, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    elif missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]:
        raise UsageError(f"trainer.num_nodes={nodes} needs {', '.join(missing)} set on every node, or torchrun")
    else:
        node, meeting = int(os.environ["NODE_RANK"]), {}
    shared = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // devices)),
        **os.environ,
        **meeting,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TORCHELASTIC_RUN_ID": "mhc",
        "WORLD_SIZE": str(devices * nodes),
        "LOCAL_WORLD_SIZE": str(devices),
        "GROUP_RANK": str(node),
    }
    return [shared | {"LOCAL_RANK": str(rank), "RANK": str(node * devices + rank)} for rank in range(devices)]
