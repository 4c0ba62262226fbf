"""Starting one node's ranks for `trainer.devices=N`, each as `python -m mhc.training.launch.launcher FOLDER PID`.

Lightning's launcher repeats the command line, so each of its ranks would run a whole sweep again. Here the ranks get
one job's config in a file, and leave their outcomes beside it. Secrets go through their environment instead.
"""

import json
import logging
import os
import pkgutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, ProcessFailure, start_processes

from mhc.config import Config, redact
from mhc.errors import UsageError, plain_warnings
from mhc.training.launch.environment import rank_variables
from mhc.training.launch.signals import StopSignals
from mhc.training.ranks import EXPECTED_ERRORS, Interrupted, RunStopped

Job = Callable[[Config], dict[str, Any]]
JOB_FILE = "job.json"
SECRETS = "MHC_CONFIG_SECRETS"  # the sections of the config that the file has only with masks


def launch(job: Job, config: Config, devices: int, nodes: int) -> dict[str, Any]:
    """Run `job(config)` in `devices` new processes, and return its summary or raise what stopped it."""
    stored = config.stored()
    secrets = {name: values for name, values in config.to_dict().items() if values != stored[name]}
    with tempfile.TemporaryDirectory(prefix="mhc-") as name:
        folder = Path(name)
        (folder / JOB_FILE).write_text(json.dumps([f"{job.__module__}:{job.__name__}", stored]))
        stop = _run_ranks(folder, _environments(devices, nodes, {SECRETS: json.dumps(secrets)}))
        answered = [path for rank in range(devices) if (path := _outcome_file(folder, rank)).exists()]
        outcome = json.loads(answered[0].read_text()) if answered else {}
    if "error" in outcome:
        raise Interrupted(outcome["error"], outcome["signal"]) if outcome["signal"] else RunStopped(outcome["error"])
    if stop is not None:
        raise stop
    return outcome["summary"]


def _environments(devices: int, nodes: int, shared: dict[str, str]) -> dict[int, dict[str, str]]:
    """What each rank has beside this process's variables."""
    shared = shared | {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // devices))),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if nodes == 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    elif missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]:
        raise UsageError(f"trainer.num_nodes={nodes} needs {', '.join(missing)} set on every node, or torchrun or srun")
    node = os.environ["NODE_RANK"] if nodes > 1 else "0"
    if not (node.isdecimal() and int(node) < nodes):
        raise UsageError(f"NODE_RANK must be from 0 to {nodes - 1}, for trainer.num_nodes={nodes}, not {node!r}")
    return {rank: shared | rank_variables("mhc", int(node), nodes, rank, devices) for rank in range(devices)}


def _run_ranks(folder: Path, environments: dict[int, dict[str, str]]) -> RunStopped | None:
    """Returns what cut the ranks short, if anything did.

    A first signal is passed on, and the ranks may take as long as they need to save. A second Ctrl-C kills them, since
    one that is frozen, or waits in a collective, handles no signal.
    """
    arguments = dict.fromkeys(environments, ("-P", "-m", __name__, str(folder), str(os.getpid())))
    signals, passed_on = StopSignals(), False
    with _quiet_launcher(), ExitStack() as stack:
        with _own_signal_handlers():
            ranks = start_processes("rank", sys.executable, arguments, environments, DefaultLogsSpecs(str(folder)))
            stack.callback(ranks.close, signal.SIGKILL)
        signals.catch()
        stack.callback(signals.release)
        while (result := ranks.wait(0)) is None:
            if signals.received and not passed_on:
                passed_on = True
                for pid in ranks.pids().values():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signals.received)
            time.sleep(0.05)
    if signals.received:
        return Interrupted("a signal ended the ranks outside of a training step", signals.received)
    if result.is_failed():
        return RunStopped(f"{_cause(list(result.failures.values()))}. resume=auto resumes from the last checkpoint")
    return None


def _cause(failures: list[ProcessFailure]) -> str:
    """The ranks that follow a failed one exit with 1, or on the launcher's SIGTERM."""
    for failure in failures:
        if failure.exitcode not in (1, -signal.SIGTERM):
            status = failure.exitcode
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            return f"rank {failure.local_rank} of this node {how}, so the others were stopped"
    return "the ranks have stopped on the error above"


@contextmanager
def _own_signal_handlers() -> Iterator[None]:
    """Take back the signals for which torch installs its handlers. With SIGHUP it would undo nohup."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
                stack.callback(signal.signal, number, signal.getsignal(number))
        yield


@contextmanager
def _quiet_launcher() -> Iterator[None]:
    """We say ourselves why the ranks have ended."""
    logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        yield


def _outcome_file(folder: Path, local_rank: int) -> Path:
    return folder / f"outcome-{local_rank}.json"


@plain_warnings()
def _be_a_rank(folder: Path, launcher: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts, there is nothing to save.
    threading.Thread(target=_exit_with, args=(launcher,), daemon=True).start()
    name, stored = json.loads((folder / JOB_FILE).read_text())
    values = stored | json.loads(os.environ.pop(SECRETS))

    outcome: dict[str, Any]
    try:
        outcome = {"summary": pkgutil.resolve_name(name)(Config.from_dict(values))}
    except (RunStopped, *EXPECTED_ERRORS) as error:
        outcome = {"error": redact(str(error)), "signal": getattr(error, "signal_number", 0)}
    file = _outcome_file(folder, int(os.environ["LOCAL_RANK"]))
    file.with_suffix(".partial").write_text(json.dumps(outcome))
    file.with_suffix(".partial").replace(file)
    # On a failure the launcher stops the other ranks, which may still be waiting to meet this one.
    sys.exit(int("error" in outcome))


def _exit_with(launcher: int) -> None:
    """A launcher that is killed cannot stop its ranks."""
    while os.getppid() == launcher:
        time.sleep(0.02)
    os._exit(1)


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]), int(sys.argv[2]))
