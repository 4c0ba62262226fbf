"""Somewhere for the Triton kernels to run: a GPU, or else Triton's interpreter."""

import functools
import warnings
from contextlib import contextmanager

import pytest
import torch


@contextmanager
def hosted():
    """Yield the device to use. On leaving, Triton and the environment are as they were."""
    pytest.importorskip("triton")  # Before the flag is set, which would fix Triton's own functions as interpreted.
    if torch.cuda.is_available():
        yield "cuda"
        return
    with pytest.MonkeyPatch.context() as patch, _interpreting(patch), warnings.catch_warnings():
        # NumPy warns of the NaN and infinities that a GPU makes in silence, as in masked lanes.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=r"triton\.|numpy\.")
        patch.setenv("TRITON_INTERPRET", "1")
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
