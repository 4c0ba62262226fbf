"""Running the layers' real code on tensors that hold no data, so that any host sync becomes an error.

The tensors are meta tensors, which take every branch meant for an accelerator. `.item()`, `.tolist()`, `nonzero`,
boolean indexing and the like fail on them. Kernel launches are noted, not run.
"""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mhc.backends import triton as backend

# Ops that have a meta kernel, yet sync on CUDA: for their result's size, or to check their input.
SYNCING = {"bincount", "nonzero", "masked_select", "repeat_interleave", "unique", "_unique2", "histc", "equal"}


class HostSyncError(AssertionError):
    pass


class _Dataless(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "mhc":  # Run the op itself, not the fake that meta tensors would get.
            with self:
                return torch._library.custom_ops.OPDEFS[func.name()]._init_fn(*_all_arguments(func, args), **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        indices = args[1] if name.startswith("index") and isinstance(args[1], list | tuple) else ()
        if name in SYNCING or any(index is not None and index.dtype == torch.bool for index in indices):
            raise HostSyncError(f"{func} syncs with the host")
        result = func(*args, **kwargs)
        on_device = any(leaf.is_meta for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        if on_device and any(not t.is_meta and (t.ndim or name == "_to_copy") for t in tensors):
            raise HostSyncError(f"{func} copies from the host")
        return result


def _all_arguments(func, args):
    return [*args, *(argument.default_value for argument in func._schema.arguments[len(args) :])]


@contextmanager
def dataless():
    """Yield a list that gets each launch: the kernel's name, and its arguments. Needs `hosted()` around it."""
    from mhc.backends.triton.streams import write_kernel

    launches, limit, make = [], backend.limit, torch.tensor

    def tensor(*args, device=None, **kwargs):
        if device is not None and torch.device(device).type == "meta":
            raise HostSyncError("torch.tensor copies from the host")
        return make(*args, device=device, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(write_kernel), "run", lambda self, *args, **_: launches.append((self.fn.__name__, args)))
        patch.setattr(backend, "limit", lambda call: limit(call._replace(device=torch.device("cuda"))))
        patch.setattr(torch, "tensor", tensor)
        with _Dataless():
            yield launches
