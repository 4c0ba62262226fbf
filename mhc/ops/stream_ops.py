"""The registered ops behind `streams`, on x [T, n, D], and their gradients.

Apart, a read and a write each have their own full gradient. A connection links them, which saves a pass
over the streams and a sum of two dx: the read returns a `port`, a tensor of x's shape that holds no memory;
the write gives its incoming gradient to the port; and the read's backward does the mixing's share too.
"""

from types import ModuleType
from typing import Any

from torch import Tensor

from mhc.backends import choose, portable
from mhc.backends.interface import Call, Mixing, compute_dtype
from mhc.ops.library import like, op
from mhc.ops.stochastic import sinkhorn_backend


def _reader(request: str, x: Tensor, mixing: Mixing) -> tuple[ModuleType, tuple[ModuleType, ...]]:
    """The back end for a read, and its last arguments: a portable read still gets the best Sinkhorn."""
    t, n, dim = x.shape
    backend = choose(request, Call("read_streams", x.device, x.dtype, t, dim, n, mixing.kind, mixing.iters))
    if backend is portable and mixing.kind == "mhc":
        return backend, (sinkhorn_backend(request, x.device, compute_dtype(x.dtype), t, n, mixing.iters),)
    return backend, ()


def writer(request: str, x: Tensor) -> ModuleType:
    t, n, dim = x.shape
    return choose(request, Call("write_streams", x.device, x.dtype, t, dim, n))


def _port(x: Tensor) -> Tensor:
    port = x.new_empty_strided(x.shape, (0, 0, 0))
    port[:1, :1, :1].zero_()  # Its one number. Zeroing the whole would write that once for every element.
    return port


@op("read_streams", port_out=3)
def read_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    kind: str,
    iters: int,
    eps: float,
    norm_eps: float,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """h, post, res, the port, z and inv_rms."""
    mixing = Mixing(kind, iters, eps, norm_eps)
    backend, extra = _reader(request, x, mixing)
    h, post, res, z, inv_rms = backend.read(x, weight, bias, scale, mixing, *extra)
    return h, post, res, _port(x), z, inv_rms


@read_op.register_fake
def _(x: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    (t, n, dim), new = x.shape, weight.new_empty
    return x.new_empty(t, dim), new(t, n), new(t, n, n), _port(x), new(t, weight.shape[0]), new(t)


@op("read_streams_backward")
def read_backward_op(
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
    kind: str,
    iters: int,
    eps: float,
    norm_eps: float,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mixing = Mixing(kind, iters, eps, norm_eps)
    backend, extra = _reader(request, x, mixing)
    return backend.read_backward(x, weight, bias, scale, z, inv_rms, dh, dpost, dres, dmixed, mixing, *extra)


def read_gradients(saved: tuple[Tensor, ...], grads: tuple[Tensor | None, ...], settings: tuple[Any, ...]) -> Any:
    """The gradients of x, weight, bias and scale, from those of the outputs that were used."""
    (t, n, dim), (dh, dpost, dres, dmixed) = saved[0].shape, grads[:4]
    dh = saved[0].new_zeros(t, dim) if dh is None else dh
    dpost = saved[1].new_zeros(t, n) if dpost is None else dpost
    return read_backward_op(*saved, dh, dpost, dres, dmixed, *settings)


def _save_read(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[4:])
    ctx.mark_non_differentiable(*output[4:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[4:]


def _read_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return *read_gradients(ctx.saved_tensors, grads, ctx.settings), *[None] * len(ctx.settings)


read_backward_op.register_fake(lambda *inputs: like(*inputs[:4]))
read_op.register_autograd(_read_backward, setup_context=_save_read)


@op("write_streams", port_in=4)
def write_op(x: Tensor, y: Tensor, post: Tensor, res: Tensor, port: Tensor | None, request: str) -> Tensor:
    return writer(request, x).write(x, y, post, res)


@op("write_streams_backward")
def write_backward_op(grad: Tensor, y: Tensor, post: Tensor, request: str) -> tuple[Tensor, Tensor]:
    return writer(request, grad).write_backward(grad, y, post)


@op("mix_backward")
def mix_backward_op(grad: Tensor, x: Tensor, res: Tensor, request: str) -> tuple[Tensor, Tensor]:
    return writer(request, grad).mix_backward(grad, x, res)


def _save_write(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, y, post, res, port, ctx.request = inputs
    ctx.save_for_backward(y, post, *([x, res] if port is None else []))


def _write_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, post, *mixed = ctx.saved_tensors
    grad = grad.contiguous()  # Once, for both of its readers.
    dy, dpost = write_backward_op(grad, y, post, ctx.request)
    if not mixed:
        return None, dy, dpost, None, grad, None
    dx, dres = mix_backward_op(grad, *mixed, ctx.request)
    return dx, dy, dpost, dres, None, None


write_op.register_fake(lambda x, *_: like(x)[0])
write_backward_op.register_fake(lambda grad, y, post, _: like(y, post))
mix_backward_op.register_fake(lambda grad, x, res, _: like(x, res))
write_op.register_autograd(_write_backward, setup_context=_save_write)
