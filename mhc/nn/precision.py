"""Keeping small, sensitive tensors in fp32 when a model is cast to half precision."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from mhc import private
from mhc.backends.interface import HALF, compute_dtype
from mhc.ops.dense.wide import wide_linear_op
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


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`, for use with autocast off. Its backward stays out of autocast under `torch.compile` too."""
    compiled = torch.compiler.is_compiling() and not private.exporting()
    return wide_linear_op(x, weight) if compiled else F.linear(x, weight)


class KeepsFloat32(ConvertsOwnTensors):
    """A module whose own tensors follow `.to()`, `.half()`, loading and the like in all but a narrowing to 16 bits."""

    def keeps_float32(self, tensor: Tensor) -> bool:
        return True

    def converted(self, convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        result = convert(tensor)
        if result.dtype in HALF and self.keeps_float32(tensor):
            return tensor.to(result.device, torch.float32)
        return result

    def loaded(self) -> None:
        self.restore_float32()  # `assign=True` takes over the dtypes of the state dict.

    def restore_float32(self) -> None:
        """Widen the tensors that something other than `.to()` has made 16-bit."""
        own = (*self.parameters(recurse=False), *self.buffers(recurse=False))
        if any(tensor.dtype in HALF and self.keeps_float32(tensor) for tensor in own):
            self.convert_own(lambda tensor: tensor)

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
