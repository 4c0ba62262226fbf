"""Output tensors that are cheap to touch for the first time."""

import ctypes
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
_libc = None if _ADVICE is None else ctypes.CDLL(None)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, of its shape by default, on huge pages if it is large.

    Faulting in 4 KB pages can take longer than the kernel that fills them. The memory is still PyTorch's own.
    """
    tensor = like.new_empty(shape or like.shape, dtype=dtype)
    if _libc is not None and tensor.nbytes >= 2 * HUGE_PAGE:
        start = tensor.data_ptr() + -tensor.data_ptr() % HUGE_PAGE
        size = (tensor.data_ptr() + tensor.nbytes - start) // HUGE_PAGE * HUGE_PAGE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _ADVICE)  # Only advice: a refusal does no harm.
    return tensor
