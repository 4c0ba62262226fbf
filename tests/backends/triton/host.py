"""Somewhere for the Triton kernels to run: a GPU, or else Triton's interpreter."""

import dataclasses
import functools
from contextlib import contextmanager

import numpy as np
import pytest
import torch

LACKS = set()


def refuses(call):
    """What docs/gpu.md says that the kernels do not take."""
    too_many = call.op == "grouped_mm" and call.experts > 1023
    too_deep = call.op == "quantized_mm" and call.quant == "int8" and call.dim > 133144
    return call.dtype == torch.float64 or call.streams > 16 or too_many or too_deep


@contextmanager
def hosted(wide_tiles=True):
    """Yield the device to use. On leaving, Triton and the environment are as they were.

    The interpreter's cost is per tile, so `wide_tiles` gives the projection fewer than it has on a GPU.
    """
    pytest.importorskip("triton")  # Before the flag is set, which would fix Triton's own functions as interpreted.
    if torch.cuda.is_available():
        yield "cuda"
        return
    # NumPy would warn of the NaN and infinities that a GPU makes in silence.
    with pytest.MonkeyPatch.context() as patch, _interpreting(patch), np.errstate(all="ignore"):
        _remember_types(patch)
        patch.setenv("TRITON_INTERPRET", "1")
        if wide_tiles:
            patch.setattr("mhc.backends.triton.fragments.WIDTH", 256)
            patch.setattr("mhc.backends.triton.doubly_stochastic.WARP_ENTRIES", 512)
        yield "cpu"


@contextmanager
def _interpreting(patch):
    """The interpreter patches `triton.language` at every call, slowly, and undoes only part. So patch it once."""
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    interpreted = functools.cache(lambda fn: interpreter.InterpretedFunction(fn).rewrite())
    scopes = [interpreter._patch_lang(fn) for fn in (interpreter._patch_lang, tl.standard.sum.fn)]
    patch.setattr(interpreter, "_patch_lang", lambda fn: interpreter._LangPatchScope())
    patch.setattr(triton.JITFunction, "__call__", lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs))
    try:
        yield
    finally:
        for scope in reversed(scopes):
            scope.restore()


def _remember_types(patch):
    """Most of the interpreter's time goes to building the same few types. This changes no arithmetic."""
    import triton.language as tl
    from triton.runtime import interpreter

    semantic, builder, built = interpreter.interpreter_semantic, interpreter.interpreter_builder, {}
    block_init, tensor_init, broadcast = tl.block_type.__init__, tl.tensor.__init__, semantic.broadcast_impl_value

    def block(self, element, shape):
        key = element.name, *map(int, shape)
        if key not in built:
            block_init(self, element, shape)
            self.key = key
            built[key] = dict(vars(self))
        self.__dict__ = built[key]

    def tensor(self, handle, type):
        key = "tensor", getattr(type, "key", type.name)
        if key not in built:
            tensor_init(self, handle, type)
            built[key] = {**vars(self), "handle": None}
        self.__dict__ = {**built[key], "handle": handle}

    def stretched(value, shape):
        data, old = np.empty(shape, value.handle.data.dtype), value.handle
        data[...] = old.data
        return tl.tensor(interpreter.TensorHandle(data, old.dtype), tl.block_type(value.dtype, list(shape)))

    def broadcast_pair(*pair):
        first, second = (getattr(value.type, "key", (None,))[1:] for value in pair)
        if first == second:
            return pair
        if first and second and len(first) != len(second):
            return broadcast(*pair)
        shape = np.broadcast_shapes(first, second)
        return tuple(v if own == shape else stretched(v, shape) for v, own in zip(pair, (first, second), strict=True))

    patch.setattr(tl.block_type, "__init__", block)
    patch.setattr(tl.tensor, "__init__", tensor)
    patch.setattr(semantic, "broadcast_impl_value", broadcast_pair)
    # Outside debug mode, the result of this check is thrown away.
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
