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


class Op:
    """`mhc::name`. It runs with autocast off, and takes and gives contiguous tensors.

    The argument at `port_in` and the result at `port_out` only carry a gradient, and are left as they are.
    PyTorch's dispatcher costs as much as a small kernel, so a call that nothing traces goes round it.
    """

    def __init__(self, name: str, function: Callable[..., Any], port_in: int, port_out: int) -> None:
        @functools.wraps(function)
        def run(*args: Any) -> Any:
            with full_precision(args[0].device):
                results = function(*_contiguous(args, port_in))
            if isinstance(results, Tensor):
                return _own(results.contiguous())
            return tuple(map(_own, _contiguous(results, port_out)))

        self.name, self.run = name, run
        self.registered = torch.library.custom_op(f"mhc::{name}.{OVERLOAD}", run, mutates_args=())
        self.register_fake = self.registered.register_fake
        self.with_gradient: Callable[..., Any] = self.registered

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            results = self.run(*args)
            setup_context(ctx, args, results)
            return results

        self.registered.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"mhc::{self.name}", (torch.autograd.Function,), methods)
        self.with_gradient = function.apply

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.registered(*args)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if _intercepted(tensors):
            return self.registered(*args)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self.with_gradient(*args)
        return self.run(*args)


def op(name: str, port_in: int = -1, port_out: int = -1) -> Callable[[Callable[..., Any]], Op]:
    return lambda function: Op(name, function, port_in, port_out)


def _intercepted(tensors: list[Tensor]) -> bool:
    """Whether a tracer, mode, transform or tensor subclass wants to see the op, or memory does not hold the values."""
    return (
        any(tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor() for tensor in tensors)
        or not {Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))
        or torch.overrides.has_torch_function(tensors)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


def _contiguous(values: tuple[Any, ...], but: int) -> list[Any]:
    return [v.contiguous() if isinstance(v, Tensor) and i != but else v for i, v in enumerate(values)]


def _own(result: Tensor) -> Tensor:
    """Autograd forbids changing a result in place if it is a view, even of a temporary."""
    return result.detach() if result._is_view() else result


def like(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Empty contiguous tensors of the same shapes: what a backward op's fake returns."""
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)
