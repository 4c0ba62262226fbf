"""A connection's read: two passes over the streams each way, and between them a small kernel for the coefficients."""

from typing import Any

from torch import Tensor

from mhc.backends.interface import Mixing
from mhc.backends.triton.coefficients import coefficients_backward_kernel, coefficients_kernel
from mhc.backends.triton.projection import project, project_backward
from mhc.backends.triton.stochastic import matrix_tile
from mhc.backends.triton.streams import collapse, overlaps
from mhc.backends.triton.tiles import launch, power_of_two, row_blocks


def read(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: Mixing
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    (tokens, n, dim), new, shape = x.shape, weight.new_empty, _tile(x, weight, mixing)
    products, squares = project(x, weight)
    z, inv_rms, pre, post, res = (
        new(tokens, len(weight)),
        new(tokens),
        new(tokens, n),
        new(tokens, n),
        new(tokens, n, n),
    )
    tensors = products, squares, bias, scale, z, inv_rms, pre, post, res
    numbers = tokens, len(products), n * dim, mixing.iters, float(mixing.eps), float(mixing.norm_eps)
    launch(coefficients_kernel, row_blocks(tokens, shape), *tensors, *numbers, **shape)
    return collapse(x, pre), post, res, z, inv_rms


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (tokens, n, dim), new, shape = x.shape, weight.new_empty, _tile(x, weight, mixing)
    dpre, dres = overlaps(x, dh, dmixed, dres, weight)
    sums = new(tokens, mixing.iters, 2, n) if mixing.kind == "mhc" else None
    pre, res, dnorm = new(tokens, n), new(tokens, n, n), new(tokens)
    dlogits, dproduct, dscale = new(z.shape), new(z.shape), new(tokens, len(scale))
    tensors = z, inv_rms, bias, scale, dpre, dpost, dres, sums, pre, res, dlogits, dproduct, dscale, dnorm
    numbers = tokens, n * dim, mixing.iters, float(mixing.eps)
    launch(coefficients_backward_kernel, row_blocks(tokens, shape), *tensors, *numbers, **shape)
    dx, dweight = project_backward(x, weight, dh, dmixed, pre, res, dproduct, dnorm)
    return dx, dweight, dlogits.sum(0), dscale.sum(0)


def _tile(x: Tensor, weight: Tensor, mixing: Mixing) -> dict[str, Any]:
    shape, shares = matrix_tile(x.shape[1]), 1
    if mixing.kind == "lite":
        shares = power_of_two(len(weight) - 2 * shape["N"])
        shape["BT"] = min(shape["BT"], max(1024 // (shares * shape["NP"]), 1))
    return {**shape, "KIND": mixing.kind, "ROWS": len(weight), "SHARES": shares}
