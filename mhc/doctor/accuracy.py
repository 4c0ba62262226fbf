"""Results and gradients against the formulas in float64, and a short training run against the portable path."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mhc.backends import choose, clear_used, requested, selfcheck, use_backend
from mhc.backends.interface import HALF, Call
from mhc.doctor.cases import CASES, Case, Size
from mhc.models import Transformer
from mhc.nn import aux_loss, param_groups, update_balance

CHUNK = 2048  # tokens that the formula takes at once
STEPS = 20
LOSS_GAP = 0.02


class WrongResultError(Exception):
    pass


def check(name: str, size: Size) -> str:
    case = CASES[name](size)
    error, where = largest_error(case, size.device)
    limit = max(3e-2 if size.dtype in HALF else 1e-4, {"none": 0, "int8": 0.05, "fp8": 0.12}[case.quant])
    if not error <= limit:
        raise WrongResultError(f"{where} is off by {error:.1e}, and the limit is {limit:g}")
    return f"error {error:.0e}, limit {limit:g}"


def check_against_portable(call: Call) -> str:
    """For an op that `mhc.reference` does not have."""
    error, limit = selfcheck.error(choose(requested(), call), selfcheck.trial(call)), selfcheck.tolerance(call)
    if not error <= limit:
        raise WrongResultError(f"it is off the portable path by {error:.1e}, and the limit is {limit:g}")
    return f"error {error:.0e} against the portable path, limit {limit:g}"


def largest_error(case: Case, device: torch.device) -> tuple[float, str]:
    """The largest relative error of any token's result or gradient, or of any weight's gradient, and where it is.

    One norm over a whole tensor would hide a few wrong tokens among thousands.
    """
    wide = device if device.type == "cuda" else torch.device("cpu")  # NPUs and MPS have no float64.

    def widened(tensors: Sequence[Tensor], tokens: slice = slice(None)) -> list[Tensor]:
        moved = (tensor.detach()[tokens].to(wide) for tensor in tensors)
        return [tensor.double().requires_grad_() if tensor.is_floating_point() else tensor for tensor in moved]

    inputs = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in case.inputs]
    outputs = _listed(case.ours(*inputs, *(weight.requires_grad_() for weight in case.weights)))
    upstream = [torch.randn_like(out) for out in outputs]
    _backward(outputs, upstream)
    mine, weights, errors = _named(outputs, inputs), widened(case.weights), []
    for start in range(0, len(inputs[0]), CHUNK):
        tokens = slice(start, start + CHUNK)
        chunk = widened(inputs, tokens)
        results = _listed(case.formula(*chunk, *weights))
        _backward(results, widened(upstream, tokens))
        for what, wanted in _named(results, chunk).items():
            error, token = _row_errors(mine[what][tokens], wanted).max(0)
            errors.append((error.item(), f"{what}, at token {start + int(token)},"))
    if weights:
        # A bias's or a scale's few entries are sums over all tokens, and may cancel. So they are judged together.
        pairs = [(_gradient(own), _gradient(other)) for own, other in zip(case.weights, weights, strict=True)]
        groups = {f"the gradient of weight {i}": [pair] for i, pair in enumerate(pairs) if pair[0].ndim > 1}
        groups["the gradient of the biases and scales"] = [pair for pair in pairs if pair[0].ndim == 1]
        for what, group in groups.items():
            if group:
                got, want = (torch.cat([t.flatten() for t in side])[None] for side in zip(*group, strict=True))
                errors.append((_row_errors(got, want).item(), what))
    return max(errors)


def _listed(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _backward(outputs: list[Tensor], upstream: list[Tensor]) -> None:
    pairs = [(out, grad.detach()) for out, grad in zip(outputs, upstream, strict=True) if out.requires_grad]
    if pairs:
        torch.autograd.backward([out for out, _ in pairs], [grad for _, grad in pairs])


def _gradient(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def _named(outputs: list[Tensor], inputs: list[Tensor]) -> dict[str, Tensor]:
    grads = {f"the gradient of input {i}": _gradient(x) for i, x in enumerate(inputs) if x.requires_grad}
    return {f"result {i}": out for i, out in enumerate(outputs)} | grads


def _row_errors(got: Tensor, want: Tensor) -> Tensor:
    """For each row, relative to its own norm or the mean one, whichever is larger. NaN counts as infinite."""
    if got.shape != want.shape:
        raise WrongResultError(f"a result has shape {list(got.shape)}, not {list(want.shape)}")
    got, want = got.detach().to(want.device).double().flatten(1), want.detach().double().flatten(1)
    norms = want.norm(dim=1)
    return ((got - want).norm(dim=1) / norms.clamp(min=max(norms.mean().item(), 1e-30))).nan_to_num(nan=math.inf)


def train(size: Size, **options: Any) -> str:
    """The same model and batches on both paths. Each token follows from the one before, so the loss must fall."""
    model = Transformer(64, size.dim, 2, 4, hidden_dim=size.hidden, **options).to(size.device)
    batches = ((torch.randint(64, (STEPS, size.tokens // 32, 1)) + 5 * torch.arange(33)) % 64).to(size.device)
    with use_backend("portable"):
        expected = _losses(copy.deepcopy(model), batches, size)
    clear_used()
    losses = _losses(model, batches, size)
    gap = ((losses - expected).abs().max() / expected[0]).item()
    summary = f"loss {losses[0]:.3f} to {losses[-1]:.3f}; portable {expected[-1]:.3f}; largest gap {gap:.1e}"
    if not gap <= LOSS_GAP:
        raise WrongResultError(f"the runs diverge: {summary} of the first loss, and the limit is {LOSS_GAP}")
    if not losses[-1] < 0.9 * losses[0]:
        raise WrongResultError(f"the model does not learn: {summary}")
    return summary


def _losses(model: Transformer, batches: Tensor, size: Size) -> Tensor:
    optimizer, losses = torch.optim.AdamW(param_groups(model, 0.1), lr=0.03 / size.dim), []
    for batch in batches:
        with torch.autocast(size.device.type, torch.bfloat16, enabled=size.dtype == torch.bfloat16):
            loss = model.loss(batch[:, :-1], batch[:, 1:])
        (loss + aux_loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        update_balance(model)
        losses.append(loss.detach())
    return torch.stack(losses).cpu()
