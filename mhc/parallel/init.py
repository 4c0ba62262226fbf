"""Giving a model that was sharded on the meta device its weights, with no rank ever holding them all."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from mhc import private
from mhc.nn import Experts, SwiGLU
from mhc.parallel.gradients import local_part

LARGE = (nn.Embedding, nn.Linear, Experts, SwiGLU)
aten = torch.ops.aten
OVERWRITING = (aten.normal_, aten.uniform_, aten.fill_, aten.zero_, aten.copy_)


def local_slices(tensor: Tensor) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


@torch.no_grad()
def initialize(model: nn.Module, build: Callable[[], nn.Module], seed: int) -> None:
    """Fill a sharded `model`, after `to_empty`, with what `build()` gives on the CPU after `manual_seed(seed)`.

    So a seed means the same weights on any layout. Each rank runs `build` and draws every random number, but the
    weights of its embeddings, linear layers and experts take memory only during one op, and it keeps its own part.
    """
    targets = _tensors(model)
    outlined: list[Tensor] = []
    with _large_weights(outlined.append), torch.device("meta"):
        names = {weight: name for name, weight in _tensors(build()).items()}
    in_order = (targets.get(names.get(weight, "")) for weight in outlined)

    hollow = _HollowWeights()
    try:
        torch.manual_seed(seed)
        with _large_weights(lambda weight: hollow.add(weight, next(in_order))), torch.device("cpu"), hollow:
            built = _tensors(build())
    except _ReadsWholeWeight as op:
        warnings.warn(f"this model's initialisation reads a weight ({op}), so each rank builds it whole", stacklevel=2)
        hollow.weights.clear()
        torch.manual_seed(seed)
        with torch.device("cpu"):
            built = _tensors(build())
    for name, target in targets.items():
        if not hollow.holds(built[name]):
            local_part(target).copy_(built[name][local_slices(target)])


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


@contextmanager
def _large_weights(note: Callable[[Tensor], None]) -> Iterator[None]:
    """Call `note` with each as its module takes it."""

    def registered(module: nn.Module, name: str, weight: Tensor) -> None:
        if isinstance(module, LARGE):
            note(weight)

    with register_module_parameter_registration_hook(registered):
        yield


class _ReadsWholeWeight(Exception):
    pass


class _HollowWeights(private.TorchDispatchMode):
    """Weights whose storage exists only while an op runs on them. In between, a rank's own part lives in its shard."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[Any, tuple[Tensor, Tensor | None]] = {}  # storage -> the whole weight, and its shard

    def holds(self, tensor: Any) -> bool:
        return type(tensor) in (Tensor, nn.Parameter) and tensor.untyped_storage() in self.weights

    def add(self, weight: Tensor, target: Tensor | None) -> None:
        if not self.holds(weight):  # Otherwise it is tied to an earlier one.
            whole = weight.detach()
            self._keep_own_part(whole, target)
            self.weights[whole.untyped_storage()] = whole, target

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first, *others = [*args, *kwargs.values()] or [None]
        in_place = op.overloadpacket in OVERWRITING or (
            torch.Tag.pointwise in op.tags and op.overloadpacket.__name__.endswith("_")
        )
        others = [item for other in [first, *others] if isinstance(other, list) for item in other] + others
        if any(map(self.holds, others)) or (self.holds(first) and not (in_place or op.is_view)):
            raise _ReadsWholeWeight(op)
        if not self.holds(first):
            return op(*args, **kwargs)
        whole, target = self.weights[first.untyped_storage()]
        whole.untyped_storage().resize_(whole.nbytes)
        if in_place and target is not None:
            whole[local_slices(target)] = local_part(target).cpu()
        result = op(*args, **kwargs)
        self._keep_own_part(whole, target if in_place else None)
        return result

    @staticmethod
    def _keep_own_part(whole: Tensor, target: Tensor | None) -> None:
        if target is not None:
            local_part(target).copy_(whole[local_slices(target)])
        whole.untyped_storage().resize_(0)
