"""A connection's read: two passes over the streams each way, and between them a small kernel for the coefficients.

The write before the read joins its first pass, and that write's backward joins its last. In the single-pass form the
branch's input does not wait for the coefficients, so forward is that one pass.
"""

from typing import Any

from torch import Tensor

from mhc.backends.interface import Mixing
from mhc.backends.triton.coefficients import coefficients_backward_kernel, coefficients_kernel
from mhc.backends.triton.doubly_stochastic import matrix_tiles
from mhc.backends.triton.projection import project, write_project
from mhc.backends.triton.projection_backward import project_backward
from mhc.backends.triton.streams import collapse, overlaps
from mhc.backends.triton.tiles import launch, power_of_two, row_blocks
from mhc.backends.triton.tuning import Tile, tuned


def read(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: Mixing) -> tuple[Tensor, ...]:
    _, h, _, *rest = write_read(x, None, None, None, None, weight, bias, scale, mixing)
    return h, *rest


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
    saved = x, None, None, None, weight, bias, scale, z, inv_rms
    return write_read_backward(*saved, dh, None, dpost, dres, dmixed, mixing)[:4]


def write_read(
    x: Tensor,
    y: Tensor | None,
    last_post: Tensor | None,
    last_res: Tensor | None,
    last_pre: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    mixing: Mixing,
) -> tuple[Any, ...]:
    if y is None and last_pre is None:
        (products, squares), written, h = project(x, weight), None, None
    else:
        products, squares, written, h = write_project(x, weight, y, last_post, last_res, last_pre)
    pre, *rest = coefficients(x, bias, mixing, scale, products, squares)
    if last_pre is None:
        return written, collapse(x if written is None else written, pre), None, *rest
    return written, h, pre, *rest


def write_read_backward(
    x: Tensor,
    y: Tensor | None,
    last_post: Tensor | None,
    last_pre: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    z: Tensor,
    inv_rms: Tensor,
    dh: Tensor,
    dpre: Tensor | None,
    dpost: Tensor,
    dres: Tensor | None,
    dmixed: Tensor | None,
    mixing: Mixing,
) -> tuple[Any, ...]:
    through_h, dres = overlaps(x, dh, dmixed, dres)
    grads = through_h if dpre is None else dpre, dpost, dres
    pre, res, dlogits, dproduct, dscale, dnorm = coefficients_backward(x, bias, mixing, scale, z, inv_rms, *grads)
    mixed = dh, dmixed, pre if last_pre is None else last_pre, res
    dx, dweight, dy, dlast_post = project_backward(x, weight, y, last_post, *mixed, dproduct, dnorm)
    return dx, dweight, dlogits.sum(0), dscale.sum(0), dy, dlast_post, None if last_pre is None else through_h


def _tiles(n: int, rows: int, kind: str) -> list[Tile]:
    shares = power_of_two(rows - 2 * n) if kind == "lite" else 1
    tiles = matrix_tiles(n, min(1024 // (shares * power_of_two(n)), 32))
    return [{**tile, "KIND": kind, "ROWS": rows, "SHARES": shares} for tile in tiles]


def _sizes(x: Tensor, bias: Tensor, mixing: Mixing, *_: Tensor) -> tuple[Any, ...]:
    return x.shape[1], len(bias), mixing.kind


@tuned(_tiles, _sizes)
def coefficients(
    shape: Tile, x: Tensor, bias: Tensor, mixing: Mixing, scale: Tensor, products: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    """pre, post, res, z and inv_rms, from `project`'s results."""
    (tokens, n, dim), new = x.shape, bias.new_empty
    z, inv_rms, pre, post, res = new(tokens, len(bias)), new(tokens), new(tokens, n), new(tokens, n), new(tokens, n, n)
    tensors = products, squares, bias, scale, z, inv_rms, pre, post, res
    numbers = tokens, len(products), n * dim, mixing.iters, float(mixing.eps), float(mixing.norm_eps)
    launch(coefficients_kernel, row_blocks(tokens, shape), *tensors, *numbers, **shape)
    return pre, post, res, z, inv_rms


@tuned(_tiles, _sizes)
def coefficients_backward(
    shape: Tile, x: Tensor, bias: Tensor, mixing: Mixing, scale: Tensor, z: Tensor, inv_rms: Tensor, *grads: Tensor
) -> tuple[Tensor, ...]:
    """From the gradients of pre, post and res: pre and res again, and each token's dlogits, dproduct, dscale, dnorm."""
    (tokens, n, dim), new = x.shape, bias.new_empty
    sums = new(tokens, mixing.iters, 2, n) if mixing.kind == "mhc" else None
    results = new(tokens, n), new(tokens, n, n), new(z.shape), new(z.shape), new(tokens, len(scale)), new(tokens)
    tensors = z, inv_rms, bias, scale, *grads, sums, *results
    numbers = tokens, n * dim, mixing.iters, float(mixing.eps)
    launch(coefficients_backward_kernel, row_blocks(tokens, shape), *tensors, *numbers, **shape)
    return results
