"""What an Ascend chip refuses of PyTorch's own ops and collectives, from torch_npu's source.

It does two of these things rather than refuse them, but so slowly that they count as faults here: it sorts
integers on its auxiliary CPU, and runs an op for which it has no kernel on the host.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves

from tests.backends.npu import wheel
from tests.backends.npu.arrays import need

aten = torch.ops.aten
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
CASTS = {aten._to_copy, aten.copy_}
ALLOCATIONS = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided, aten.clone}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
REDUCIBLE = (torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def on_host(tensor):
    return tensor.device.type != "npu"


def check(chip, op, args, kwargs):
    """Raise unless this chip takes the op, some of whose tensors are on it."""
    tensors = tensors_in(args, kwargs)
    _check_devices(op, args, kwargs, tensors)
    if op.namespace == "c10d":
        need(all(t.is_contiguous() for t in tensors), f"HCCL takes contiguous tensors only, in {op}")
        if "reduce" in op.name():
            dtypes = {t.dtype for t in tensors} - {torch.bool, torch.uint8}  # torch_npu widens these two itself.
            need(dtypes <= set(REDUCIBLE), f"HCCL cannot reduce {dtypes}")
    elif op.namespace == "aten":
        _check_dtypes(chip, op, args, {t.dtype for t in tensors} | {kwargs.get("dtype")} - {None})
        need(_has_kernel(op), f"torch_npu has no kernel for {op}, and would run it on the host")


def _check_devices(op, args, kwargs, tensors):
    generators = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Generator)]
    need(not generators, f"{op} was given a generator of the CPU's")
    if op.overloadpacket is aten.copy_:
        return
    strays = [tensor for tensor in tensors if on_host(tensor)]
    if op.overloadpacket in INDEXING:  # Indices may be on the host, and so may a single value.
        strays = [t for t in tensors_in(args[2:]) if on_host(t) and t.ndim] + [t for t in args[:1] if on_host(t)]
    elif torch.Tag.pointwise in op.tags or op.name().startswith(("aten::_foreach", "aten::fill", "aten::masked_fill")):
        written = tensors_in(args[0] if op._schema.is_mutable and "out" not in kwargs else kwargs.get("out"))
        strays = [t for t in strays if t.ndim or any(t is other for other in written)]  # A scalar may be read.
    need(not strays, f"{op} was given tensors on both the NPU and the CPU")


def _check_dtypes(chip, op, args, dtypes):
    if dtypes & set(FP8) and not (op.is_view or op.overloadpacket in ALLOCATIONS):
        need(op.overloadpacket in CASTS, f"{op} does not take fp8")
        need(len(dtypes) == 1 or chip == "950", f"the {chip} cannot cast to or from fp8")
    if op.overloadpacket in (aten.sort, aten.argsort):
        need(args[0].is_floating_point(), "integers are sorted on the auxiliary CPU")


@functools.cache
def _has_kernel(op):
    """The vendor's own, or one that torch builds out of other ops."""
    name, kernels = op.name().removeprefix("aten::"), wheel.aten_kernels()
    if name in kernels or op.has_kernel_for_dispatch_key("CompositeExplicitAutograd"):
        return True
    if not op.has_kernel_for_dispatch_key("CompositeExplicitAutogradNonFunctional"):
        return False
    # One with a CPU kernel too is structured: it only calls its own `out=` form.
    base = name.partition(".")[0].removesuffix("_")
    return not op.has_kernel_for_dispatch_key("CPU") or any(kernel.startswith(f"{base}.") for kernel in kernels)
