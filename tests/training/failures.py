"""Jobs of test_cluster.py's ranks. They import no Lightning, so they start quickly."""

import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from mhc.errors import UsageError
from mhc.training.launch.watchdog import Watchdog


def all_alike():
    try:
        with Watchdog("127.0.0.1"):
            raise UsageError("no such corpus")
    except UsageError as error:
        return str(error)


def what_a_rank_sees(config):
    files = "".join(path.read_text() for path in Path(sys.argv[1]).rglob("*") if path.is_file())
    key = config.callbacks["alert"]["api_key"]
    return {"key, reversed": key[::-1], "files": files, "environment": str(os.environ)}


def one(folder, rank, how):
    os.dup2(os.open(folder / "stderr.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    with Watchdog("127.0.0.1"):
        dist.barrier()
        if dist.get_rank() != rank:
            threading.Event().wait()  # As in an NCCL collective; gloo would notice a closed connection.
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise torch.OutOfMemoryError("tried to allocate 2 GiB")
