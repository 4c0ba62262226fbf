"""Keeping small, sensitive tensors in fp32 when a model is cast to half precision."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from mhc.backends.interface import HALF, compute_dtype
from mhc.private import ConvertsOwnTensors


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


class KeepsFloat32(ConvertsOwnTensors):
    """A module whose own tensors follow `.to()`, `.half()` and the like in all but a narrowing to 16 bits."""

    def keeps_float32(self, tensor: Tensor) -> bool:
        return True

    def converted(self, convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        result = convert(tensor)
        if result.dtype in HALF and self.keeps_float32(tensor):
            return tensor.to(result.device, torch.float32)
        return result

    def warn_if_narrowed(self, tensor: Tensor) -> None:
        """Some casts, FSDP's among them, do not go through `.to()`."""
        if tensor.dtype in HALF and not torch.compiler.is_compiling():
            warnings.warn(
                f"mhc: the fp32 tensors of a {type(self).__name__} were rounded to {tensor.dtype}, which changes its "
                "results. Shard with mhc.parallel.shard_model; or give fully_shard these parameters as ignored_params, "
                "or as a unit of their own with no param_dtype; or, after loading, call .float() on this module",
                RuntimeWarning,
                stacklevel=2,
            )
