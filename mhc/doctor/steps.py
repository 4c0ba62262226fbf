"""Running one step so that the next can run whatever happens to it."""

import contextlib
import gc
import importlib
import multiprocessing
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from mhc import backends
from mhc.backends import choice
from mhc.backends.interface import UnsupportedError

OK, FAILED, LEFT_OUT = "ok", "FAILED", "left out"


class Step(NamedTuple):
    name: str
    work: Callable[[], str]  # It returns what it found, or raises.
    timing: bool = False


class Outcome(NamedTuple):
    status: str
    text: str
    back_ends: str = ""
    traceback: str = ""


def perform(step: Step, device: torch.device) -> Outcome:
    """A kernel that `auto` drops for the portable path gives right results, and still fails the step."""
    torch.manual_seed(0)
    backends.clear_used()
    guard = getattr(choice.module(choice.BY_DEVICE.get(device.type, "portable")), "on_trial", contextlib.nullcontext)
    try:
        with warnings.catch_warnings(record=True) as caught, contextlib.nullcontext() if step.timing else guard(device):
            warnings.simplefilter("always")
            text = step.work()
    except UnsupportedError as error:
        return Outcome(LEFT_OUT, str(error))
    except Exception as error:
        return Outcome(FAILED, f"{type(error).__name__}: {error}", _back_ends(), traceback.format_exc())
    ours = [message for warning in caught if (message := str(warning.message)).startswith("mhc: ")]
    dropped = any("Using the portable path" in message for message in ours)
    return Outcome(FAILED if dropped else OK, "; ".join([*dict.fromkeys(ours), text]), _back_ends())


def _back_ends() -> str:
    """Such as "triton", or "npu, portable for swiglu"."""
    used = backends.used()
    fused, plain = sorted(set(used.values()) - {"portable"}), [op for op in used if used[op] == "portable"]
    return ", ".join([*fused, *([f"portable for {' and '.join(plain)}" if fused else "portable"] if plain else [])])


class Worker:
    """Performs steps in a process of its own, and in a new one after a failure.

    One bad address in a kernel leaves a GPU unusable to its process, and a kernel or a compiler can hang or crash.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.process: Any = None

    def perform(self, step: Step, seconds: float) -> Outcome:
        """Raises TimeoutError if the step takes longer."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, far_end = context.Pipe()
            self.process = context.Process(target=_serve, args=(far_end, str(self.device)))
            self.process.start()
            far_end.close()
        try:
            self.pipe.send(step)
            outcome = self.pipe.recv() if self.pipe.poll(seconds) else None
        except (EOFError, OSError):
            self.process.join(10)
            outcome = Outcome(FAILED, f"its process died with exit status {self.process.exitcode}")
        if outcome is None or outcome.status == FAILED:
            self.close()
        if outcome is None:
            raise TimeoutError
        return outcome

    def close(self) -> None:
        if self.process is not None:
            self.pipe.close()
            self.process.join(3)
            self.process.kill()
            self.process = None


def _serve(pipe: Connection, name: str) -> None:
    if name.startswith("npu"):
        importlib.import_module("torch_npu")  # torch knows no such device until then.
    device = torch.device(name)
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            pipe.send(perform(pipe.recv(), device))
            gc.collect()  # The next step needs the memory.
