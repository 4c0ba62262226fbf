"""A mistake in declaring an op's gradients is an error, not a gradient that goes missing."""

import pytest
import torch
from torch import Tensor

from mhc.ops.library import like, op


def test_a_gradient_of_no_argument_is_refused():
    @op("test_misnamed", lambda x: like(x))
    def product(x: Tensor, w: Tensor) -> Tensor:
        return x * w

    def backward(grad: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return grad * w, grad * x

    with pytest.raises(TypeError, match="'weight' must be an argument"):
        product.gradients("x", "weight")(backward)
    product.gradients("x", "w")(backward)
    x, w = torch.tensor([2.0], requires_grad=True), torch.tensor([3.0], requires_grad=True)
    product(x, w).backward()
    assert (x.grad.item(), w.grad.item()) == (3, 2)


def test_a_result_that_was_not_declared_is_refused():
    @op("test_undeclared", lambda x: (like(x), like(x)))
    def multiples(x: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * x, 3 * x

    @multiples.gradients("x")
    def backward(grad: Tensor, x: Tensor) -> Tensor:
        return 2 * grad

    with pytest.raises(ValueError, match="longer"):
        multiples(torch.ones(1, requires_grad=True))
