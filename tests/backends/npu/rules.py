"""What an Ascend chip refuses of PyTorch's own ops and collectives, from torch_npu's and CANN's source.

It does two of these things rather than refuse them, but so slowly that they count as faults here: it runs what its
vector cores lack on its auxiliary CPU, and an op for which it has no kernel on the host.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves

from tests.backends.npu import wheel
from tests.backends.npu.arrays import FLOAT, need

aten = torch.ops.aten
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
CASTS = {aten._to_copy, aten.copy_}
ALLOCATIONS = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided, aten.clone}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
REDUCIBLE = (torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
# The dtypes in which the vector cores run an op, on every chip and then on A2 and A3. Its in-place form is the same.
ON_EVERY_CHIP = {"sort": FLOAT, "argsort": FLOAT, "searchsorted": (), "bucketize": (), "cummax": (), "cummin": ()}
ON_EVERY_CHIP |= {"_cummax_helper": (), "_cummin_helper": ()}
BYTES = (torch.int8, torch.uint8)
ON_OLDER_CHIPS = ON_EVERY_CHIP | {
    "cumsum": (*FLOAT, torch.int32),
    "floor_divide": (*FLOAT, torch.int32, *BYTES),
    "index_add": (*FLOAT, torch.int32, torch.int16),
    "masked_fill": (*FLOAT, torch.int32, torch.int8, torch.bool),
    "scatter": (*FLOAT, torch.int32, *BYTES),
    "scatter_add": (*FLOAT, torch.int32, *BYTES),
    "scatter_reduce": (*FLOAT, torch.int32, *BYTES),
    "topk": FLOAT,
    "unique_consecutive": (),
}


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
        _check_fp8(chip, op, {t.dtype for t in tensors} | {kwargs.get("dtype")} - {None})
        _check_cores(chip, op, args, kwargs)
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


def _check_fp8(chip, op, dtypes):
    if dtypes & set(FP8) and not (op.is_view or op.overloadpacket in ALLOCATIONS):
        need(op.overloadpacket in CASTS, f"{op} does not take fp8")
        need(len(dtypes) == 1 or chip == "950", f"the {chip} cannot cast to or from fp8")


def _check_cores(chip, op, args, kwargs):
    name, limited = op.overloadpacket.__name__.removesuffix("_"), ON_EVERY_CHIP if chip == "950" else ON_OLDER_CHIPS
    name = "floor_divide" if kwargs.get("rounding_mode") == "floor" else name
    if name in limited:
        dtype = kwargs.get("dtype") or args[0].dtype
        if op is aten.cumsum.default and not kwargs.get("dtype") and not dtype.is_floating_point:
            dtype = torch.int64
        need(dtype in limited[name], f"the {chip} runs {name} of {dtype} on its auxiliary CPU")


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
