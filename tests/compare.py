"""Running a function forward and backward, and measuring how far results lie apart."""

import torch

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def relative_error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return ((got - want).norm() / want.norm().clamp(min=1e-12)).item()


def assert_near(got, want, tolerance=1e-4):
    """Tensors, or lists of them, agree in norm."""
    pairs = [(got, want)] if isinstance(got, torch.Tensor) else zip(got, want, strict=True)
    errors = [relative_error(*pair) for pair in pairs]
    assert all(error <= tolerance for error in errors), errors


def upstream(outputs):
    """A loss with a random gradient that every dtype holds exactly. Under a plain sum, Sinkhorn's would vanish."""
    generator = torch.Generator().manual_seed(1)
    grads = [(torch.randn(out.shape, generator=generator) * 16).round() / 16 for out in outputs]
    return sum((out * grad.to(out)).sum().float() for out, grad in zip(outputs, grads, strict=True))


def forward_backward(function, *inputs, parameters=()):
    """The outputs, then the gradients of the floating-point inputs and of the parameters."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    leaves = [x for x in inputs if x.requires_grad] + list(parameters)
    return [*outputs, *torch.autograd.grad(upstream(outputs), leaves, materialize_grads=True)]
