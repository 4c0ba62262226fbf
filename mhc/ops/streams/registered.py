"""The registered ops behind `streams`, on x [T, n, D], and their gradients.

Apart, a read and a write each have their own full gradient. A connection links them, which saves a pass
over the streams and a sum of two dx: the read returns a `placeholder`, the write gives its incoming gradient to that
placeholder, and the read's backward does the mixing's share too. A read can also carry out the last connection's write.
"""

from types import ModuleType
from typing import Any

from torch import Tensor

from mhc.backends import choose, portable
from mhc.backends.choice import offers
from mhc.backends.interface import Call, Mixing, compute_dtype
from mhc.ops.library import like, op, placeholder
from mhc.ops.streams.sinkhorn import sinkhorn_backend


def _reader(
    request: str, x: Tensor, y: Tensor | None, single_pass: bool, mixing: Mixing
) -> tuple[ModuleType, bool, tuple[ModuleType, ...]]:
    """The back end for a read; whether it writes too; and, for a portable read, the one for its Sinkhorn."""
    t, n, dim = x.shape
    facts = x.device, x.dtype, t, dim, n, mixing.kind, mixing.iters
    if single_pass or (y is not None and offers(request, x.device, "write_read")):
        call = Call("write_read", *facts, single_pass=single_pass, branch_dtype=None if y is None else y.dtype)
        if (backend := choose(request, call)) is not portable:
            return backend, True, ()
    backend = portable if single_pass else choose(request, Call("read_streams", *facts))
    if backend is portable and mixing.kind == "mhc":
        return backend, False, (sinkhorn_backend(request, x.device, compute_dtype(x.dtype), t, n, mixing.iters),)
    return backend, False, ()


def writer(request: str, x: Tensor, y: Tensor | None = None) -> ModuleType:
    t, n, dim = x.shape
    return choose(
        request, Call("write_streams", x.device, x.dtype, t, dim, n, branch_dtype=(x if y is None else y).dtype)
    )


def _or_empty(results: Any, beside: Tensor) -> Any:
    """An op cannot return None."""
    return tuple(beside.new_empty(0) if result is None else result for result in results)


def _fake_read(x: Tensor, weight: Tensor, y: Tensor | None, last_pre: Tensor | None) -> Any:
    (t, n, dim), new = x.shape, weight.new_empty
    pre, written = None if last_pre is None else new(t, n), None if y is None else like(x)
    h, post, res = x.new_empty(t, dim), new(t, n), new(t, n, n)
    results = h, pre, post, res, placeholder(x), new(t, weight.shape[0]), new(t), written
    return _or_empty(results, weight)


def _fake_gradients(x: Any, weight: Any, bias: Any, scale: Any, y: Any, last_post: Any, last_pre: Any) -> Any:
    return _or_empty((t if t is None else like(t) for t in (x, weight, bias, scale, y, last_post, last_pre)), weight)


@op(
    "read_streams",
    _fake_read,
    flops=lambda x, weight: 2 * len(x) * weight.numel(),
    placeholder_in="last_placeholder",
    placeholder_out=4,
)
def read_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    y: Tensor | None,
    last_post: Tensor | None,
    last_pre: Tensor | None,
    last_res: Tensor | None,
    last_placeholder: Tensor | None,
    kind: str,
    iters: int,
    eps: float,
    norm_eps: float,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """h, pre, post, res, the placeholder, z, inv_rms and the streams as written. See `portable.write_read`."""
    mixing, written, pre = Mixing(kind, iters, eps, norm_eps), None, None
    backend, fused, extra = _reader(request, x, y, last_pre is not None, mixing)
    parameters = weight, bias, scale, mixing, *extra
    if y is not None and not fused:
        x = written = writer(request, x, y).write(x, y, last_post, last_res)
    if fused:
        written, h, pre, post, res, z, inv_rms = backend.write_read(x, y, last_post, last_res, last_pre, *parameters)
    elif last_pre is not None:
        _, h, pre, post, res, z, inv_rms = backend.write_read(x, None, None, None, last_pre, *parameters)
    else:
        h, post, res, z, inv_rms = backend.read(x, *parameters)
    return _or_empty((h, pre, post, res, placeholder(x), z, inv_rms, written), weight)


@op("read_streams_backward", _fake_gradients, flops=lambda x, weight: 4 * len(x) * weight.numel())
def read_backward_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    y: Tensor | None,
    last_post: Tensor | None,
    last_pre: Tensor | None,
    z: Tensor,
    inv_rms: Tensor,
    dh: Tensor,
    dpre: Tensor | None,
    dpost: Tensor,
    dres: Tensor | None,
    dmixed: Tensor | None,
    kind: str,
    iters: int,
    eps: float,
    norm_eps: float,
    request: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the first seven arguments, of which x is the streams that were read."""
    mixing = Mixing(kind, iters, eps, norm_eps)
    backend, fused, extra = _reader(request, x, y, last_pre is not None, mixing)
    saved, rest = (weight, bias, scale, z, inv_rms, dh), (dpost, dres, dmixed, mixing, *extra)
    if fused:
        return _or_empty(backend.write_read_backward(x, y, last_post, last_pre, *saved, dpre, *rest), weight)
    if last_pre is not None:
        grads = list(backend.write_read_backward(x, None, None, last_pre, *saved, dpre, *rest))
    else:
        grads = [*backend.read_backward(x, *saved, *rest), None, None, None]
    if y is not None:
        grads[4:6] = writer(request, x, y).write_backward(grads[0], y, last_post)
    return _or_empty(grads, weight)


def read_gradients(saved: tuple[Any, ...], grads: tuple[Tensor | None, ...], settings: tuple[Any, ...]) -> Any:
    """The gradients of `read_op`'s nine tensors, from those of the outputs that were used."""
    (x, weight, *_, y, _, last_pre), (dh, dpre, dpost, dres, dmixed) = saved[:7], grads[:5]
    t, n, dim = x.shape
    dh = x.new_zeros(t, dim) if dh is None else dh
    dpre = None if last_pre is None else weight.new_zeros(t, n) if dpre is None else dpre
    dpost = weight.new_zeros(t, n) if dpost is None else dpost
    results = read_backward_op(*saved, dh, dpre, dpost, dres, dmixed, *settings)
    dx, *others = (None if tensor is None else result for tensor, result in zip(saved[:7], results, strict=True))
    return (dx, *others, None, None) if y is None else (None, *others, None, dx)


def _save_read(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0] if inputs[4] is None else output[7], *inputs[1:7], *output[5:7])
    ctx.mark_non_differentiable(*output[5:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[9:]


def _read_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return *read_gradients(ctx.saved_tensors, grads, ctx.settings), *[None] * len(ctx.settings)


read_op.register_autograd(_read_backward, _save_read)


@op("write_streams", lambda x: like(x), placeholder_in="placeholder")
def write_op(x: Tensor, y: Tensor, post: Tensor, res: Tensor, placeholder: Tensor | None, request: str) -> Tensor:
    return writer(request, x, y).write(x, y, post, res)


@op("write_streams_backward", lambda y, post: (like(y), like(post)))
def write_backward_op(grad: Tensor, y: Tensor, post: Tensor, request: str) -> tuple[Tensor, Tensor]:
    return writer(request, grad, y).write_backward(grad, y, post)


@op("mix_backward", lambda x, res: (like(x), like(res)))
def mix_backward_op(grad: Tensor, x: Tensor, res: Tensor, request: str) -> tuple[Tensor, Tensor]:
    return writer(request, grad).mix_backward(grad, x, res)


def _save_write(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, y, post, res, linked, ctx.request = inputs
    ctx.save_for_backward(y, post, *([x, res] if linked is None else []))


def _write_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, post, *mixed = ctx.saved_tensors
    grad = grad.contiguous()  # Once, for both of its readers.
    dy, dpost = write_backward_op(grad, y, post, ctx.request)
    if not mixed:
        return None, dy, dpost, None, grad, None
    dx, dres = mix_backward_op(grad, *mixed, ctx.request)
    return dx, dy, dpost, dres, None, None


write_op.register_autograd(_write_backward, _save_write)
