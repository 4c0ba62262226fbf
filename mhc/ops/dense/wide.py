"""A linear map that autocast cannot round, in either direction.

`torch.compile` traces backward under the caller's autocast, even for a region whose forward has turned it off.
"""

from torch import Tensor
from torch.nn import functional as F

from mhc.ops.library import by_token, op


@op("wide_linear", lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[0]))
def wide_linear_op(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., dim], weight [out, dim] -> [..., out]."""
    return F.linear(x, weight)


@wide_linear_op.gradients("x", "weight")
def _backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return grad @ weight, by_token(grad, 1).T @ by_token(x, 1)
