"""SwiGLU: allocate the results and launch `kernels/experts.cpp`."""

import math

from torch import Tensor

from mhc.backends.cpu.loader import launch, library, threads_for
from mhc.backends.cpu.memory import empty


def _settings(pre: Tensor, limit: float | None) -> tuple:
    return threads_for(pre), pre.shape[0], pre.shape[1] // 2, pre.dtype, math.inf if limit is None else limit


def swiglu(pre: Tensor, limit: float | None) -> Tensor:
    out = empty(pre, pre.shape[0], pre.shape[1] // 2)
    launch(library("experts").swiglu, *_settings(pre, limit), pre, out)
    return out


def swiglu_backward(grad: Tensor, pre: Tensor, weights: Tensor, limit: float | None) -> tuple[Tensor, ...]:
    results = empty(pre), empty(grad), empty(weights)
    launch(library("experts").swiglu_backward, *_settings(pre, limit), grad, pre, weights, *results)
    return results
