"""Running one step so that the next can run whatever happens to it."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from mhc import backends, private
from mhc.backends import choice
from mhc.backends.interface import UnsupportedError

OK, FAILED, LEFT_OUT = "ok", "FAILED", "left out"


class Step(NamedTuple):
    name: str
    work: Callable[[], str]  # It returns what it found, or raises.
    timing: bool = False
    seconds: float = 90  # On a GPU, it counts as hung after this long.
    needs: tuple[str, ...] = ()  # optional packages


class Outcome(NamedTuple):
    status: str
    text: str
    back_ends: str = ""
    traceback: str = ""
    seconds: float = 0


def perform(step: Step, device: torch.device) -> Outcome:
    """A kernel that `auto` drops for the portable path gives right results, and still fails the step."""
    torch.manual_seed(0)
    backends.clear_used()
    guard = getattr(choice.module(choice.BY_DEVICE.get(device.type, "portable")), "on_trial", contextlib.nullcontext)
    try:
        with warnings.catch_warnings(record=True) as caught, contextlib.nullcontext() if step.timing else guard(device):
            warnings.simplefilter("always")
            text = step.work()
            torch.get_device_module(device).synchronize()  # A kernel's error must not surface in the next step.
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

    def __init__(self, device: torch.device, variables: Mapping[str, str] | None = None) -> None:
        self.device, self.variables = device, dict(variables or {})
        self.process: Any = None
        self.has_hung = False  # in a check, which fails the run

    def perform(self, step: Step, seconds: float) -> Outcome:
        """Raises TimeoutError if the step takes longer."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, far_end = context.Pipe()
            process = context.Process(target=_serve, args=(far_end, str(self.device), self.variables))
            process.start()
            self.process = process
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

    def kill(self) -> None:
        """End the process, and the compilers that it has started. Any thread may call this."""
        if (process := self.process) is not None:
            if hasattr(os, "killpg"):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()

    def close(self) -> None:
        if self.process is not None:
            self.pipe.close()
            self.process.join(5)
            self.kill()
            self.process.join(10)  # Until then it holds the device's memory.
            self.process = None


def _serve(pipe: Connection, name: str, variables: dict[str, str]) -> None:
    if hasattr(os, "setsid"):
        os.setsid()
        threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(variables)
    if name.startswith("npu"):
        importlib.import_module("torch_npu")  # torch knows no such device until then.
    device = torch.device(name)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(perform(step := pipe.recv(), device))
            if step.timing and private.compiler_loaded():
                torch.compiler.reset()
            gc.collect()  # The next step needs the memory.
            gc.freeze()  # Otherwise each collection walks through all that has been imported.


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)
