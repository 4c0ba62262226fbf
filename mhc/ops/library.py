"""Registering a function as a `torch.library` op.

An op takes the requested back end as its last argument and chooses when it runs. So a compiled graph holds
no choice that could go stale, and backward, given the same request, gets the back end that forward got.
"""

import functools
import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

# Inductor's cache key has an op's name but not its Python code, and would serve an old backward after an
# upgrade. So every op's overload name is a hash of this package's source.
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
OVERLOAD = "v" + hashlib.sha256(_SOURCE).hexdigest()[:12]


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which autocast is off."""
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast gives to matrix products on this device, if it is on."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def op(name: str, port_in: int = -1, port_out: int = -1) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """Register `mhc::name`. It runs with autocast off, and takes and gives contiguous tensors.

    The argument at `port_in` and the result at `port_out` only carry a gradient, and are left as they are.
    """

    def register(function: Callable[..., Any]) -> CustomOpDef:
        @functools.wraps(function)
        def run(*args: Any) -> Any:
            with full_precision(args[0].device):
                results = function(*_contiguous(args, port_in))
            if isinstance(results, Tensor):
                return _own(results.contiguous())
            return tuple(map(_own, _contiguous(results, port_out)))

        return torch.library.custom_op(f"mhc::{name}.{OVERLOAD}", run, mutates_args=())

    return register


def _contiguous(values: tuple[Any, ...], but: int) -> tuple[Any, ...]:
    return tuple(v.contiguous() if isinstance(v, Tensor) and i != but else v for i, v in enumerate(values))


def _own(result: Tensor) -> Tensor:
    """Autograd forbids changing a result in place if it is a view, even of a temporary."""
    return result.detach() if result._is_view() else result


def like(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Empty contiguous tensors of the same shapes: what a backward op's fake returns."""
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)
