"""The connection and Sinkhorn: allocate the results and launch `kernels/streams.cpp`."""

from torch import Tensor

from mhc.backends.cpu.loader import launch, library, threads_for
from mhc.backends.cpu.memory import empty
from mhc.backends.interface import KINDS, Mixing


def sinkhorn(logits: Tensor, iters: int, eps: float) -> Tensor:
    return sinkhorn_backward(None, logits, iters, eps)


def sinkhorn_backward(grad: Tensor | None, logits: Tensor, iters: int, eps: float) -> Tensor:
    (t, n, _), out = logits.shape, empty(logits)
    launch(library("streams", n).sinkhorn, threads_for(logits), t, iters, float(eps), logits, grad, out)
    return out


def _sizes(x: Tensor) -> tuple:
    return threads_for(x), x.shape[0], x.shape[2], x.dtype


def _settings(weight: Tensor, mixing: Mixing) -> tuple:
    return KINDS.index(mixing.kind), weight.shape[0], mixing.iters, float(mixing.eps)


def read(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: Mixing) -> tuple[Tensor, ...]:
    (t, n, dim), new = x.shape, weight.new_empty
    results = empty(x, t, dim), new(t, n), new(t, n, n), new(t, weight.shape[0]), new(t)
    settings = *_sizes(x), *_settings(weight, mixing), float(mixing.norm_eps)
    launch(library("streams", n).read_streams, *settings, x, weight, bias, scale, *results)
    return results


def read_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    z: Tensor,
    inv_rms: Tensor,
    dh: Tensor,
    dpost: Tensor,
    dres: Tensor | None,
    dmixed: Tensor | None,
    mixing: Mixing,
) -> tuple[Tensor, ...]:
    inputs = x, weight, bias, scale, z, inv_rms, dh, dpost, dres, dmixed
    grads = tuple(map(empty, inputs[:4]))
    launch(library("streams", x.shape[1]).read_backward, *_sizes(x), *_settings(weight, mixing), *inputs, *grads)
    return grads


def write(x: Tensor, y: Tensor, post: Tensor, res: Tensor) -> Tensor:
    out = empty(x)
    launch(library("streams", x.shape[1]).write_streams, *_sizes(x), y.dtype, x, y, post, res, out)
    return out


def write_backward(grad: Tensor, y: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
    dy, dpost = empty(y), empty(post)
    launch(library("streams", grad.shape[1]).write_backward, *_sizes(grad), y.dtype, grad, y, post, dy, dpost)
    return dy, dpost


def mix_backward(grad: Tensor, x: Tensor, res: Tensor) -> tuple[Tensor, Tensor]:
    dx, dres = empty(x), empty(res)
    launch(library("streams", x.shape[1]).mix_backward, *_sizes(x), grad, x, res, dx, dres)
    return dx, dres
