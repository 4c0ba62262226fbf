"""Keeping small, sensitive tensors in fp32 when a model is cast to half precision."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from mhc.backends.interface import HALF, compute_dtype


def wide_empty(*shape: int) -> Tensor:
    """An empty tensor in fp32, or in fp64 if that is the default dtype."""
    return torch.empty(shape, dtype=compute_dtype(torch.get_default_dtype()))


def assign(target: Tensor, values: Tensor) -> None:
    """Copy whole values into a tensor, which FSDP may have sharded before it was initialised."""
    values = values.to(target.dtype)
    if hasattr(target, "device_mesh"):
        from torch.distributed.tensor import DTensor, distribute_tensor

        assert isinstance(target, DTensor)
        values = distribute_tensor(values, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(values)


class KeepsFloat32(nn.Module):
    """A module whose own tensors follow `.to()`, `.half()` and the like in all but a narrowing to 16 bits."""

    def keeps_float32(self, tensor: Tensor) -> bool:
        return True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for child in self.children() if recurse else ():
            child._apply(fn)

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype in HALF and self.keeps_float32(tensor):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse=False)
