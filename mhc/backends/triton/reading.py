"""A connection's read: two passes over the streams each way, and between them a small kernel for the coefficients.

The write before the read joins its first pass, and that write's backward joins its last. In the single-pass form the
branch's input does not wait for the coefficients, so forward is that one pass. With more than 4 streams, or a width
that is no multiple of 16 bytes, the write has a pass of its own.
"""

from typing import Any

from torch import Tensor

from mhc.backends.interface import Mixing
from mhc.backends.triton.coefficients import coefficients_backward_kernel, coefficients_kernel
from mhc.backends.triton.doubly_stochastic import matrix_tile
from mhc.backends.triton.projection import constants, fuses, new_operand, project, write_project
from mhc.backends.triton.projection_backward import project_backward
from mhc.backends.triton.streams import collapse, overlaps, write
from mhc.backends.triton.tiles import launch, power_of_two, row_blocks
from mhc.backends.triton.tuning import Tile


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
    if fuses(x, weight) and (y is not None or last_pre is not None):
        products, squares, written, h = write_project(x, weight, y, last_post, last_res, last_pre)
    else:
        written, h = None if y is None else write(x, y, last_post, last_res), None
        products, squares = project(x if written is None else written, weight)
    pre, *rest = coefficients(x, bias, mixing, scale, products, squares)
    if h is None:
        h = collapse(x if written is None else written, pre if last_pre is None else last_pre)
    return written, h, None if last_pre is None else pre, *rest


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
    through_h, through_mixing = overlaps(x, dh, dmixed)
    if through_mixing is not None:
        dres = through_mixing if dres is None else dres + through_mixing
    elif dres is None:
        dres = dpost.new_zeros(*dpost.shape, x.shape[1])
    grads = through_h if dpre is None else dpre, dpost, dres
    pre, res, *rest = coefficients_backward(x, bias, mixing, scale, z, inv_rms, *grads)
    results = project_backward(x, weight, y, last_post, dh, dmixed, pre if last_pre is None else last_pre, res, *rest)
    return *results, None if last_pre is None else through_h


def _tile(n: int, rows: int, kind: str) -> Tile:
    shares = power_of_two(rows - 2 * n) if kind == "lite" else 1
    tile = matrix_tile(n, 4, min(1024 // (shares * power_of_two(n)), 32)) if kind == "lite" else matrix_tile(n)
    return {**tile, "KIND": kind, "ROWS": rows, "SHARES": shares}


def coefficients(
    x: Tensor, bias: Tensor, mixing: Mixing, scale: Tensor, products: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    """pre, post, res, z and inv_rms, from `project`'s results."""
    (tokens, n, dim), new = x.shape, bias.new_empty
    shape = _tile(n, len(bias), mixing.kind)
    z, inv_rms, pre, post, res = new(tokens, len(bias)), new(tokens), new(tokens, n), new(tokens, n), new(tokens, n, n)
    tensors = products, squares, bias, scale, z, inv_rms, pre, post, res
    numbers = tokens, len(products), n * dim, mixing.iters, float(mixing.eps), float(mixing.norm_eps)
    launch(coefficients_kernel, row_blocks(tokens, shape), *tensors, *numbers, **shape)
    return pre, post, res, z, inv_rms


def coefficients_backward(
    x: Tensor, bias: Tensor, mixing: Mixing, scale: Tensor, z: Tensor, inv_rms: Tensor, *grads: Tensor
) -> tuple[Tensor, ...]:
    """From the gradients of pre, post and res: pre and res again, dproduct, dnorm, and shares of dbias and dscale."""
    (tokens, n, dim), rows, new = x.shape, len(bias), bias.new_empty
    shape = _tile(n, rows, mixing.kind) | constants(x.dtype, rows)
    grid = row_blocks(tokens, shape)
    sums = new(tokens, mixing.iters, 2, n) if mixing.kind == "mhc" else None
    by_token = new(tokens, n), new(tokens, n, n), new_operand(x, tokens, rows), new(tokens)
    results = *by_token, new(*grid, rows), new(*grid, len(scale))
    tensors = z, inv_rms, bias, scale, *grads, sums, *results
    launch(coefficients_backward_kernel, grid, *tensors, tokens, n * dim, mixing.iters, float(mixing.eps), **shape)
    return results
