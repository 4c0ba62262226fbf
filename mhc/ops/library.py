"""Registering a function as a `torch.library` op.

An op takes the requested back end as its last argument and chooses when it runs. So a compiled graph holds
no choice that could go stale, and backward, given the same request, gets the back end that forward got.
Names and schemas stay the same between versions, so that a program saved by `torch.export` goes on loading.
"""

import functools
import hashlib
import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from mhc import private

Function = Callable[..., Any]
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
CACHE_TAG = "mhc-" + hashlib.sha256(_SOURCE).hexdigest()[:12]
_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which autocast is off."""
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast gives to matmuls on this device, if it is on."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a matmul with x has here and now."""
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or x.dtype


class Op:
    """`mhc::name`. It runs with autocast off, and takes and gives contiguous tensors.

    fake, flops: give empty results for the compiler, and a count for `FlopCounterMode`, from the arguments they name.
    placeholder_in, placeholder_out: the argument, and the result's place, of a `placeholder`, which is not copied.
    PyTorch's dispatcher costs as much as a small kernel, so a call that nothing traces goes around it.
    """

    def __init__(
        self,
        name: str,
        function: Function,
        fake: Function,
        flops: Function | None = None,
        placeholder_in: str | None = None,
        placeholder_out: int = -1,
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self.name, self.arguments = name, _names(function)
        placeholder_at, fake = self.arguments.index(placeholder_in) if placeholder_in else -1, self._by_name(fake)

        @functools.wraps(function)
        def run(*args: Any) -> Any:
            with full_precision(args[0].device):
                results = function(*_contiguous(args, placeholder_at))
            if isinstance(results, Tensor):
                return _own(results.contiguous())
            return tuple(map(_own, _contiguous(results, placeholder_out)))

        def traced(*args: Any) -> Any:
            # Inductor's cache key has an op's name but not its code, and would serve an old backward after an upgrade.
            if private.tracing() and CACHE_TAG not in torch.compiler.config.cache_key_tag:
                torch.compiler.config.cache_key_tag += CACHE_TAG
            return fake(*args)

        def refuse(*_: Any) -> None:
            raise RuntimeError(f"mhc::{name} has no autograd formula: for higher derivatives, use mhc.reference")

        self.run, self.flops = run, flops and self._by_name(flops)
        self.registered = torch.library.custom_op(f"mhc::{name}", run, mutates_args=(), tags=tags)
        self.registered.register_fake(traced)
        self.register_autograd(refuse, lambda ctx, inputs, output: None)

    def gradients(self, *of: str, results: tuple[str, ...] = ("out",), **options: Any) -> Callable[[Function], "Op"]:
        """Register `mhc::name_backward`, which gives the gradients `of` these arguments from that of the first result.

        After that gradient it names those arguments, and any others and `results` that it needs. Just these are saved.
        """

        def register(function: Function) -> Op:
            def fake(**given: Tensor) -> Any:
                return tuple(like(given[name]) for name in of) if of[1:] else like(given[of[0]])

            def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
                outputs = (output,) if isinstance(output, Tensor) else output
                values = dict(zip((*self.arguments, *results), (*inputs, *outputs), strict=True))
                needed = [values[name] for name in names]
                ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in needed))
                ctx.settings = [None if isinstance(value, Tensor) else value for value in needed]
                ctx.mark_non_differentiable(*outputs[1:])

            def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
                pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
                found = backward_op(grad, *(setting if tensor is None else tensor for tensor, setting in pairs))
                by_name = dict(zip(of, found if of[1:] else [found], strict=True))
                return tuple(by_name.get(name) for name in self.arguments)

            names = _names(function)[1:]
            if missing := [name for name in of if name not in self.arguments or name not in names]:
                raise TypeError(f"{missing[0]!r} must be an argument of both mhc::{self.name} and its backward")
            backward_op = Op(f"{self.name}_backward", function, fake, **options)
            self.register_autograd(backward, save)
            return backward_op

        return register

    def register_autograd(self, backward: Function, setup_context: Function) -> None:
        """As `torch.library`'s, for a backward that is more than one op."""

        def forward(ctx: Any, *args: Any) -> Any:
            results = self.run(*args)
            setup_context(ctx, args, results)
            return results

        def function(vmap: bool, **methods: Function) -> Any:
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

    def _by_name(self, function: Function) -> Function:
        """`function`, called with those of this op's arguments that it names, or with all for `**keywords`."""
        names = _names(function) or self.arguments
        return lambda *args: function(**{name: args[self.arguments.index(name)] for name in names})


def op(name: str, fake: Function, **options: Any) -> Callable[[Function], Op]:
    return lambda function: Op(name, function, fake, **options)


def by_token(tensor: Tensor, axes: int) -> Tensor:
    """Join all but the last `axes` axes into one."""
    if tensor.ndim == axes + 1:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-axes]), *tensor.shape[-axes:])


def int32(ids: Tensor) -> Tensor:
    """As the kernels take them. A value out of range stays so, where a plain cast could wrap it into range."""
    return ids if ids.dtype == torch.int32 else ids.clamp(-(2**31), 2**31 - 1).int()


def placeholder(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros of this shape that hold no memory: they carry the gradient of values that travel some other way."""
    zeros = like.new_empty_strided(like.shape, (0,) * like.ndim, dtype=dtype)
    if zeros.numel():
        zeros.as_strided((), ()).zero_()  # Its one number. Zeroing the whole would write that once for every element.
    return zeros


def like(tensor: Tensor) -> Tensor:
    """An empty contiguous tensor of the same shape, for a fake to return."""
    return tensor.new_empty(tensor.shape)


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


def _names(function: Function) -> list[str]:
    return inspect.getfullargspec(function).args


def _contiguous(values: tuple[Any, ...], but: int) -> list[Any]:
    return [v.contiguous() if isinstance(v, Tensor) and i != but else v for i, v in enumerate(values)]


def _own(result: Tensor) -> Tensor:
    """Autograd forbids changing a result in place if it is a view, even of a temporary."""
    return result.detach() if private.is_view(result) else result
