"""A model's training against another way to the same result: the portable path, and eager steps for a CUDA graph."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mhc.backends import clear_used, use_backend
from mhc.config.schema import Config
from mhc.doctor.accuracy import document_ids
from mhc.doctor.errors import WrongResultError, judge, limit, whole_error
from mhc.doctor.sizes import Size
from mhc.models import Transformer
from mhc.nn import Router, aux_loss, update_balance
from mhc.training.optim import build_optimizer

STEPS = 20
LOSS_GAP = 0.02


def build_model(size: Size, **options: Any) -> Transformer:
    with size.wide_device:  # A GPU draws weights far faster than its host.
        return Transformer(size.vocab, **size.model_options() | options).to(size.device)


def optimizer_settings(name: str, size: Size) -> dict[str, Any]:
    """The trainer's `optim.*`, with rates at which rounding does not drive two runs apart."""
    return {"name": name, "lr": 0.03 / size.dim} | ({"lr": 2e-3, "adamw_lr": 0.03 / size.dim} if name == "muon" else {})


def optimizer_for(model: torch.nn.Module, name: str, size: Size, head: Tensor | None = None) -> Optimizer:
    return build_optimizer(
        model, Config.from_dict({"run_dir": ".", "optim": optimizer_settings(name, size)}).optim, head
    )


def batch(size: Size) -> list[Tensor]:
    """ids, targets and document ids [rows, seq_len]. Each token follows from the one before, so a model can learn."""
    rows = size.tokens // size.seq_len
    ids = (torch.randint(size.vocab, (rows, 1)) + 5 * torch.arange(size.seq_len + 1)) % size.vocab
    return [part.contiguous().to(size.device) for part in (ids[:, :-1], ids[:, 1:], document_ids(rows, size.seq_len))]


def forward_backward(model: Transformer, size: Size, ids: Tensor, targets: Tensor, documents: Tensor | None) -> Tensor:
    with size.autocast():
        loss = model.loss(ids, targets, document_ids=documents)
    (loss + aux_loss(model)).backward()
    return loss.detach()


def against_portable(size: Size, optimizer: str, **options: Any) -> str:
    """The same model and batches of packed documents on both paths."""
    model, batches = build_model(size, **options), [batch(size) for _ in range(STEPS)]
    with use_backend("portable"):
        expected = _losses(copy.deepcopy(model), optimizer, batches, size)
    clear_used()
    losses = _losses(model, optimizer, batches, size)
    gap = ((losses - expected).abs().max() / expected[0]).item()
    summary = f"loss {losses[0]:.3f} to {losses[-1]:.3f}; portable {expected[-1]:.3f}; largest gap {gap:.1e}"
    if not gap <= LOSS_GAP:
        raise WrongResultError(f"the runs diverge: {summary} of the first loss, and the limit is {LOSS_GAP}")
    if not losses[-1] < 0.9 * losses[0]:
        raise WrongResultError(f"the model does not learn: {summary}")
    return summary


def _losses(model: Transformer, name: str, batches: Sequence[list[Tensor]], size: Size) -> Tensor:
    optimizer, losses = optimizer_for(model, name, size, model.head.weight), []
    for each in batches:
        losses.append(forward_backward(model, size, *each))
        optimizer.step()
        optimizer.zero_grad()
        update_balance(model)
    return torch.stack(losses).cpu()


def graph(size: Size) -> str:
    """Forward and backward, captured once and replayed on other batches, against an eager twin.

    A host sync would end the capture. The routers' biases show that a replay counts the experts' load too.
    """
    model, fixed = build_model(size), batch(size)
    twin, loss = copy.deepcopy(model), torch.zeros((), device=size.device)

    def work() -> None:
        loss.copy_(forward_backward(model, size, *fixed))

    def end_step() -> None:
        model.zero_grad()
        update_balance(model)

    replay, errors = _captured(work, end_step), []
    twin.load_state_dict(model.state_dict())
    for _ in range(2):
        for target, part in zip(fixed, batch(size), strict=True):
            target.copy_(part)
        replay()
        twin.zero_grad()
        errors.append((whole_error(loss, forward_backward(twin, size, *fixed)), "the loss"))
        before = _biases(twin)
        update_balance(model)
        update_balance(twin)
        errors.append((whole_error(_gradients(model), _gradients(twin)), "the gradient"))
        errors.append((whole_error(_biases(model) - before, _biases(twin) - before), "the move of the routers' biases"))
    return judge(*max(errors), limit(size.dtype))


def _captured(work: Callable[[], None], end_step: Callable[[], None]) -> Callable[[], None]:
    """Run one eager step, which builds and checks the kernels. Then capture `work`, and return what replays it."""
    stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        end_step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(captured, stream=stream):
        work()
    return captured.replay


def _gradients(model: Transformer) -> Tensor:
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def _biases(model: Transformer) -> Tensor:
    return torch.cat([module.bias for module in model.modules() if isinstance(module, Router)])
