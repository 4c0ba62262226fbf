"""Choosing a back end for a call: the one named, or the best that loads, fits and passes its self-check."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from mhc import private
from mhc.backends import portable, selfcheck
from mhc.backends.interface import Call, UnavailableError, UnsupportedError
from mhc.errors import UsageError

NAMES = ("auto", "portable", "cpu", "triton", "npu")
BY_DEVICE = {"cpu": "cpu", "cuda": "triton", "npu": "npu"}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_choice = _Choice()
_open_blocks: list[str] = []  # of all threads
_used: dict[str, str] = {}
_faults: dict[tuple[str, Call], str | None] = {}
_warned: set[str] = set()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within the block, and in this thread, this back end runs every op that it implements, or raises."""
    previous, _choice.name = _choice.name, _known(name, "back end")
    _open_blocks.append(name)
    try:
        yield
    finally:
        _choice.name = previous
        _open_blocks.remove(name)


def requested() -> str:
    """The name given to `use_backend`, else `MHC_BACKEND`, else "auto"."""
    name = _choice.name
    # An accelerator's checkpointed blocks are recomputed in a thread of autograd's, which Python did not start.
    if name is None and private.recomputing() and threading.current_thread().name.startswith("Dummy"):
        name = next(reversed(_open_blocks), None)
    return name or _known(os.environ.get("MHC_BACKEND") or "auto", "MHC_BACKEND")


def used() -> dict[str, str]:
    """For each op that has run in this process, the back end that ran it last."""
    return dict(_used)


def clear_used() -> None:
    _used.clear()


def choose(request: str, call: Call) -> ModuleType:
    """The back end for this call. The same request and call always get the same one, so backward follows forward."""
    name = _automatic(call) if request == "auto" else _by_name(request, call)
    _used[call.op] = name
    return module(name)


def offers(request: str, device: torch.device, op: str) -> bool:
    """Whether the back end that is asked for has a kernel for this op at all."""
    name = BY_DEVICE.get(device.type, "portable") if request == "auto" else request
    return op in module(name).OPS


@functools.cache
def module(name: str) -> ModuleType:
    return portable if name == "portable" else importlib.import_module(f"mhc.backends.{name}")


def _known(name: str, source: str) -> str:
    if name not in NAMES:
        raise UsageError(f"unknown {source} {name!r}: choose one of {', '.join(NAMES)}")
    return name


def _by_name(name: str, call: Call) -> str:
    backend = module(name)
    if name == "portable" or call.op not in backend.OPS:
        return "portable"
    if reason := backend.limit(call):
        raise UnavailableError(f"the {name} back end cannot run this {call.op}: {reason}")
    backend.load(call)
    return name


def _automatic(call: Call) -> str:
    name = BY_DEVICE.get(call.device.type)
    if name is None or call.op not in module(name).OPS or module(name).limit(call):
        return "portable"
    key = (name, selfcheck.variant(call))
    if key not in _faults:
        _faults[key] = _first_use(name, call)
    return "portable" if _faults[key] else name


def _first_use(name: str, call: Call) -> str | None:
    """Load a kernel and compare it with the portable path. Warn of a fault, once, and return it."""
    try:
        module(name).load(call)
    except UnsupportedError:
        raise
    except UnavailableError as error:
        topic, fault = name, f"the {name} back end is unavailable: {error}"
    else:
        mismatch = selfcheck.fault(module(name), call)
        if mismatch is None:
            return None
        topic, fault = (
            f"{name} {call.op}",
            f"the {name} back end's {call.op} failed its self-check: {mismatch}",
        )
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"mhc: {fault}. Using the portable path; see `mhc doctor`.", RuntimeWarning, stacklevel=2)
    return fault
