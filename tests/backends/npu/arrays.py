"""What the mocks share. They compute in NumPy, so no gradient can leak through them."""

import numpy as np
import torch

HALF = (torch.float16, torch.bfloat16)
FLOAT = (*HALF, torch.float32)
FP32, INT32, INT64 = (torch.float32,), (torch.int32,), (torch.int64,)


def need(condition, rule):
    """Refuse a call, as the device would, or might."""
    if not condition:
        raise RuntimeError(f"outside the vendor's contract: {rule}")


def array(name, tensor, dtypes, *shape):
    """Check an argument, and return its values; floats as fp32. None in `shape` is any length."""
    need(tensor is not None and tensor.numel() > 0, f"{name} must not be empty")
    need(tensor.dtype in dtypes, f"{name} must be one of {dtypes}, not {tensor.dtype}")
    fits = tensor.ndim == len(shape) and all(want in (None, got) for want, got in zip(shape, tensor.shape, strict=True))
    need(fits, f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
    # A copy: once NumPy has shared a tensor's memory, FSDP can no longer free it.
    return tensor.detach().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True).numpy()


def tensor(values, dtype=torch.float32):
    return torch.from_numpy(np.array(values, order="C")).to(dtype)


def garbage(shape, dtype=np.float32):
    """Uninitialised memory: NaN, which survives a product with 0, or an integer that is no good as anything."""
    return np.full(shape, np.nan if np.issubdtype(dtype, np.floating) else np.iinfo(dtype).max - 50, dtype)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))
