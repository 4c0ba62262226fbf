"""Keeping ranks in agreement, above all about when to stop. With one process these are plain calls."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from mhc.backends import UnavailableError
from mhc.errors import MissingExtraError, UsageError

T = TypeVar("T")
# A mistake of the user's, or the disk's: these get a message and no traceback.
EXPECTED_ERRORS = (UsageError, MissingExtraError, UnavailableError, OSError)


class RunStopped(Exception):
    """The run cannot go on. Every rank raises this at the same point, so none is left waiting."""


class Interrupted(RunStopped):
    """A signal ended the run. If training had begun, a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class Votes:
    """Questions that the ranks answer within the all-reduce of each step's losses, and so with no sync of their own."""

    def __init__(self) -> None:
        self._answers: list[Callable[[], bool]] = []
        self._totals: list[float] = []

    def add(self, answer: Callable[[], bool]) -> Callable[[], bool]:
        """Returns a function that tells whether any rank said yes in the latest step. One process is asked anew."""
        index = len(self._answers)
        self._answers.append(answer)
        self._totals.append(0)
        return lambda: self._totals[index] > 0 if distributed() else answer()

    def cast(self, like: Tensor) -> list[Tensor]:
        """This rank's answers, each [1]. Filling a tensor, unlike copying one from the host, does not wait."""
        return [like.new_full((1,), answer()) for answer in self._answers if distributed()]

    def count(self, totals: Sequence[float]) -> None:
        """Take the sums over the ranks of what `cast` gave."""
        self._totals[: len(totals)] = totals


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if distributed() else 0


def launcher_rank() -> int:
    """The rank that torchrun or SLURM gave this process; it is known before the ranks have met."""
    return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)


def log(message: str) -> None:
    """Print on rank 0, above the progress bar."""
    if rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


def gather(value: T) -> list[T]:
    """Every rank's `value`, on every rank."""
    if not distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_every_rank(action: Callable[[], T]) -> list[T]:
    """Return all ranks' results. If a mistake or the disk makes `action` fail on one, all of them stop."""
    result: Any = None
    failure = None
    try:
        result = action()
    except EXPECTED_ERRORS as error:
        failure = str(error)
    outcomes = gather((result, failure))
    for _, failure in outcomes:
        if failure is not None:
            raise RunStopped(failure)
    return [result for result, _ in outcomes]


def on_first_rank(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone; every rank gets its result, or stops with its error."""
    results: list[Any] = on_every_rank(action if rank() == 0 else lambda: None)
    return results[0]


def all_reduce_max(value: int, device: torch.device) -> int:
    """The maximum over ranks. It syncs with the device, so what is asked in every step goes into `Votes`."""
    if not distributed():
        return value
    tensor = torch.tensor(value, dtype=torch.int32, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over the ranks, in place."""
    if distributed():
        dist.all_reduce(values)
    return values
