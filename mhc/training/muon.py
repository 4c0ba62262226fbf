"""Muon: momentum, orthogonalised by a Newton-Schulz iteration (Jordan et al., 2024)."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

# Each step maps a singular value s to A*s + B*s^3 + C*s^5: steep at 0, and settling between 0.7 and 1.2.
A, B, C = 3.4445, -4.7750, 2.0315


def orthogonalize(matrices: Tensor, steps: int = 5) -> Tensor:
    """Bring the singular values of each of `[batch, rows, columns]` near 1, and keep its singular vectors."""
    # bf16 is accurate enough, but only an accelerator multiplies it quickly.
    x = matrices.float() if matrices.device.type in ("cpu", "mps") else matrices.bfloat16()
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-12)
    tall = x.shape[1] > x.shape[2]
    for _ in range(steps):
        gram = x.mT @ x if tall else x @ x.mT  # on the shorter side
        factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        factor.diagonal(dim1=1, dim2=2).add_(A)
        x = x @ factor if tall else factor @ x
    return x


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum and decoupled weight decay, for weights of shape `[..., rows, columns]`.

    Leading axes count separate matrices, such as experts. Matrices of one shape are iterated as a batch.
    Weights may be DTensors: a matrix that is split over ranks is gathered, and whole ones stay where they are.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        newton_schulz_steps: int = 5,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "steps": newton_schulz_steps}
        super().__init__(params, defaults)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.ndim < 2:
                    raise ValueError(f"Muon takes matrices, not shape {tuple(weight.shape)}: give that to AdamW")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weights in _batches(weight for weight in group["params"] if weight.grad is not None):
                with torch.autocast(weights[0].device.type, enabled=False):  # A trainer may leave it on.
                    self._update(weights, group)
        return loss

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        rows, columns = weights[0].shape[-2:]
        directions = [_whole_matrices(self._nesterov(weight, group["momentum"])) for weight in weights]
        batches = [direction.reshape(-1, rows, columns) for direction in directions]
        updates = orthogonalize(torch.cat(batches) if len(batches) > 1 else batches[0], group["steps"])
        lr = group["lr"] * max(1.0, rows / columns) ** 0.5
        sizes = [len(batch) for batch in batches]
        for weight, direction, update in zip(weights, directions, updates.split(sizes), strict=True):
            update = update.view(direction.shape)
            if isinstance(weight, DTensor):
                if _splits_matrices(weight):
                    mesh, placements = weight.device_mesh, weight.placements
                    update = distribute_tensor(update, mesh, placements, src_data_rank=None).to_local()
                weight = weight.to_local()
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update, alpha=-lr)

    def _nesterov(self, weight: Tensor, momentum: float) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        assert weight.grad is not None
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - momentum), momentum)


def _batches(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group weights by matrix shape, in batches that fit a CPU's cache or a small part of a GPU's memory."""
    by_shape = defaultdict(list)
    for weight in weights:
        by_shape[weight.shape[-2:], weight.dtype, weight.device].append(weight)
    for (_, _, device), alike in by_shape.items():
        limit = 2**19 if device.type == "cpu" else 2**26
        batch: list[Tensor] = []
        size = 0
        for weight in alike:
            if batch and size + weight.numel() > limit:
                yield batch
                batch, size = [], 0
            batch.append(weight)
            size += weight.numel()
        yield batch


def _splits_matrices(tensor: DTensor) -> bool:
    return any(where.is_shard(tensor.ndim - axis) for where in tensor.placements for axis in (1, 2))


def _whole_matrices(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.full_tensor() if _splits_matrices(tensor) else tensor.to_local()
