"""The one way in which these tests start ranks: a launch runs many jobs, and each test reads one job's results."""

import gc
import multiprocessing
import os
import socket
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

JOB_SECONDS = 180  # A job that takes longer hangs. The first may have to build kernels.


@dataclass
class Launch:
    ranks: int
    folder: Path
    names: list[str]
    exit_codes: list[int | None]  # None for a rank that hung

    def __getitem__(self, name):
        """What the job returned on each rank. Fails the test if it did not return."""
        paths = [self.folder / f"{self.names.index(name)}-{rank}.pt" for rank in range(self.ranks)]
        if not all(path.exists() for path in paths):
            pytest.fail(f"{name} did not finish; exit codes {self.exit_codes}\n{self.errors()}", pytrace=False)
        return [torch.load(path, weights_only=True) for path in paths]

    def errors(self):
        return "\n".join(path.read_text() for path in sorted(self.folder.glob("*.txt"), key=os.path.getmtime))


def launch(ranks, jobs, folder):
    """Call each of `jobs`, name -> function, on `ranks` gloo ranks, until one raises or hangs."""
    context = multiprocessing.get_context("forkserver")  # It imports torch once for all ranks of all launches.
    context.set_forkserver_preload(["mhc.parallel", "torch._dynamo", "torch.distributed.pipelining", "pytest"])
    processes = [context.Process(target=_run, args=(rank, ranks, jobs, folder)) for rank in range(ranks)]
    try:
        for process in processes:
            process.start()
        finished, deadline = -1, 0.0
        while running := [process.sentinel for process in processes if process.is_alive()]:
            if (now := len(list(folder.glob("*.pt")))) > finished:
                finished, deadline = now, time.monotonic() + JOB_SECONDS
            elif time.monotonic() > deadline:
                break
            wait(running, timeout=1)
        return Launch(ranks, folder, list(jobs), [process.exitcode for process in processes])
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def _run(rank, ranks, jobs, folder):
    torch.set_num_threads(1)
    gc.freeze()  # A collection would copy every page shared with the fork server.
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    for index, (name, job) in enumerate(jobs.items()):
        try:
            torch.save(job(), folder / f"{index}-{rank}.pt")
        except Exception:
            (folder / f"{rank}.txt").write_text(f"rank {rank}, in {name}:\n{traceback.format_exc()}")
            raise
    dist.destroy_process_group()


def assert_same(actual, expected, tolerance=1e-5, floor=1e-7):
    """Each tensor is within `tolerance` of its own largest entry. `floor` is for those that are rounding noise."""
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        allowed = tolerance * float(tensor.abs().max() if tensor.numel() else 0) + floor
        torch.testing.assert_close(actual[name], tensor, rtol=0, atol=allowed, msg=lambda text, name=name: name + text)


@contextmanager
def as_rank(rank, ranks):
    """Play one rank in this process. Collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # Its meshes equal the next rank's, but have this one's coordinates.
