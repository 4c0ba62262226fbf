"""Registering a function as a `torch.library` op.

An op takes the requested back end as its last argument and chooses when it runs. So a compiled graph holds
no choice that could go stale, and backward, given the same request, gets the back end that forward got.
Names and schemas stay the same between versions, so that a program saved by `torch.export` goes on loading.
"""

import functools
import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from mhc import private

_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
CACHE_TAG = "mhc-" + hashlib.sha256(_SOURCE).hexdigest()[:12]
_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which autocast is off."""
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast gives to matmuls on this device, if it is on."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


class Op:
    """`mhc::name`. It runs with autocast off, and takes and gives contiguous tensors.

    The argument at `port_in` and the result at `port_out` are `port`s, and are left as they are.
    PyTorch's dispatcher costs as much as a small kernel, so a call that nothing traces goes around it.
    """

    def __init__(self, name: str, function: Callable[..., Any], port_in: int, port_out: int, **options: Any) -> None:
        @functools.wraps(function)
        def run(*args: Any) -> Any:
            with full_precision(args[0].device):
                results = function(*_contiguous(args, port_in))
            if isinstance(results, Tensor):
                return _own(results.contiguous())
            return tuple(map(_own, _contiguous(results, port_out)))

        def refuse(*_: Any) -> None:
            raise RuntimeError(f"mhc::{name} has no autograd formula: for higher derivatives, use mhc.reference")

        self.name, self.run = name, run
        self.registered = torch.library.custom_op(f"mhc::{name}", run, mutates_args=(), **options)
        self.flops: Callable[..., int] | None = None  # from the op's arguments, for `FlopCounterMode`
        self.register_autograd(refuse, lambda ctx, inputs, output: None)

    def register_fake(self, fake: Callable[..., Any]) -> None:
        def traced(*args: Any) -> Any:
            # Inductor's cache key has an op's name but not its code, and would serve an old backward after an upgrade.
            if torch.compiler.is_compiling() and CACHE_TAG not in torch.compiler.config.cache_key_tag:
                torch.compiler.config.cache_key_tag += CACHE_TAG
            return fake(*args)

        self.registered.register_fake(traced)

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            results = self.run(*args)
            setup_context(ctx, args, results)
            return results

        def function(vmap: bool, **methods: Callable[..., Any]) -> Any:
            members = {name: staticmethod(method) for name, method in methods.items()}
            return type(f"mhc::{self.name}", (torch.autograd.Function,), {**members, "generate_vmap_rule": vmap})

        self.registered.register_autograd(backward, setup_context=setup_context)
        self.direct = function(False, forward=forward, backward=backward)
        # Slower to call, but `torch.func` takes only this form. Having no `jvp`, it refuses forward mode.
        self.transformable = function(
            True, forward=lambda *args: self.registered(*args), setup_context=setup_context, backward=backward
        )

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.registered(*args)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if transformed(tensors):
            return self.transformable.apply(*args)
        if intercepted(tensors):
            if self.flops is not None:
                private.tell_flop_counters(getattr(torch.ops.mhc, self.name), self.flops)
            return self.registered(*args)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self.direct.apply(*args)
        return self.run(*args)


def op(name: str, port_in: int = -1, port_out: int = -1, **options: Any) -> Callable[[Callable[..., Any]], Op]:
    return lambda function: Op(name, function, port_in, port_out, **options)


def port(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros of this shape that hold no memory: they carry the gradient of values that travel some other way."""
    zeros = like.new_empty_strided(like.shape, (0,) * like.ndim, dtype=dtype)
    if zeros.numel():
        zeros.as_strided((), ()).zero_()  # Its one number. Zeroing the whole would write that once for every element.
    return zeros


def like(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Empty contiguous tensors of the same shapes: what a backward op's fake returns."""
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def transformed(tensors: list[Tensor]) -> bool:
    """Whether this runs under `torch.func`, or in forward mode."""
    if private.transforming():
        return True
    return private.in_forward_mode() and any(unpack_dual(tensor).tangent is not None for tensor in tensors)


def intercepted(tensors: list[Tensor]) -> bool:
    """Whether a tracer, mode or tensor subclass wants to see the op, or memory does not hold the values."""
    return (
        not _PLAIN.issuperset(map(type, tensors))
        or any(map(Tensor.is_neg, tensors))
        or any(map(attrgetter("is_meta"), tensors))
        or torch.overrides.has_torch_function(tensors)
        or private.intercepted(tensors)
        or torch.jit.is_tracing()
    )


def _contiguous(values: tuple[Any, ...], but: int) -> list[Any]:
    return [v.contiguous() if isinstance(v, Tensor) and i != but else v for i, v in enumerate(values)]


def _own(result: Tensor) -> Tensor:
    """Autograd forbids changing a result in place if it is a view, even of a temporary."""
    return result.detach() if private.is_view(result) else result
