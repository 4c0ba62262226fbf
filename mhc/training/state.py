"""A run's tensors, whole or sharded, on their way into a checkpoint and back.

Optimiser state goes by the name of its weight, so a checkpoint fits any number of ranks.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from mhc.errors import UsageError
from mhc.formats.checkpoint import Checkpoint, StoredTensor
from mhc.nn import Router
from mhc.training import ranks

Sections = dict[str, dict[str, Tensor]]


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def live_tensors(model: nn.Module, optimizer: Optimizer) -> Sections:
    """The two sections of a checkpoint, as views of the tensors in use."""
    weights = model.state_dict()  # First, since it makes FSDP put the sharded parameters back.
    state = {
        f"{name}/{key}": value
        for name, weight in model.named_parameters()
        for key, value in optimizer.state.get(weight, {}).items()
    }
    return {"state_dict": weights, "optimizer": state}


def first_non_finite(sections: Sections, model: nn.Module) -> str | None:
    """The name of a trained tensor that has a NaN or an infinity on this rank. A user's mask may hold either."""
    routers = {name for name, module in model.named_modules() if isinstance(module, Router)}
    buffers = {
        name for name, _ in model.named_buffers(remove_duplicate=False) if name.rpartition(".")[0] not in routers
    }
    named = (item for tensors in sections.values() for item in tensors.items() if item[0] not in buffers)
    return next((name for name, tensor in named if not local_part(tensor).isfinite().all()), None)


def gathered(sections: Sections) -> Sections:
    """Whole tensors on rank 0's CPU, and nothing on the others. All ranks call this."""
    whole: Sections = {section: {} for section in sections}
    for section, tensors in sections.items():
        for name, tensor in tensors.items():
            full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if ranks.rank() == 0:
                whole[section][name] = full.cpu()
    return whole


@torch.no_grad()
def restore(model: nn.Module, optimizer: Optimizer, checkpoint: Checkpoint) -> None:
    """Load weights and optimiser state. Each rank reads only the pieces that it holds."""
    live = model.state_dict()
    shapes = {(name, tuple(tensor.shape)) for name, tensor in live.items()}
    if odd := shapes ^ {(name, tuple(stored.shape)) for name, stored in checkpoint.state_dict.items()}:
        raise UsageError(f"{checkpoint.path} does not fit this model: they differ in {min(odd)[0]}")
    load_weights(model, checkpoint.state_dict)

    weights = dict(model.named_parameters())
    fused = {weight for group in optimizer.param_groups if group.get("fused") for weight in group["params"]}
    for entry, stored in checkpoint.optimizer.items():
        name, _, key = entry.rpartition("/")
        weight = weights[name]
        if key == "step":  # Only fused AdamW counts on the device.
            value = stored.read().to(weight.device if weight in fused else "cpu")
        else:
            value = _fill(torch.empty_like(weight), stored)
        optimizer.state[weight][key] = value


@torch.no_grad()
def load_weights(model: nn.Module, weights: Mapping[str, StoredTensor]) -> None:
    """Fill the model from `weights`, whose names and shapes fit it."""
    for name, tensor in model.state_dict().items():
        _fill(tensor, weights[name])


def _fill(tensor: Tensor, stored: StoredTensor) -> Tensor:
    part = local_part(tensor)
    part.copy_(stored.read(_offsets(tensor), part.shape))
    return tensor


def _offsets(tensor: Tensor) -> Sequence[int]:
    return tensor.__create_chunk_list__()[0].offsets if isinstance(tensor, DTensor) else [0] * tensor.ndim
