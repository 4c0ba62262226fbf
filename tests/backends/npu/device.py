"""A pretend `npu` device for a whole process, to show that training puts and keeps its work there.

Its tensors hold CPU memory, but like a real device's they refuse to meet CPU tensors, NumPy or fp64.
Nothing here can be undone, so only a subprocess calls `install`, through the torch_npu that `package` writes.
"""

import functools
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
COUNT = 2
FACTORIES = [
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
]
TAKE_CPU_TENSORS = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
AUTOCAST = [aten.linear.default, aten.scaled_dot_product_attention.default]
_alive = []  # Registrations last as long as their objects do.


class OnNPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        assert held.dtype != torch.float64, "an NPU has no fp64"
        self = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="npu:0"
        )
        self.held = held
        return self

    def __repr__(self):
        return f"OnNPU({self.held})"

    def tolist(self):
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not all(issubclass(kind, cls) for kind in types):
            return NotImplemented
        if op.namespace == "mhc":  # Its Python code must see the device.
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1), *args, **kwargs)
        if op.overloadpacket is aten.to:  # Within an op, it arrives whole.
            return op.decompose(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if op.overloadpacket not in TAKE_CPU_TENSORS and any(t.ndim and not isinstance(t, cls) for t in tensors):
            raise RuntimeError(f"{op} was given tensors on both the NPU and the CPU")
        given = {id(_on_host(tensor)): tensor for tensor in tensors} if op._schema.is_mutable else {}
        leaves_device = kwargs.get("device") is not None and kwargs["device"].type != "npu"
        results = op(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        if leaves_device:
            return results
        return tree_map_only(torch.Tensor, lambda t: given[id(t)] if id(t) in given else cls(t), results)


def _on_host(value):
    if isinstance(value, torch.device) and value.type == "npu":
        return torch.device("cpu")
    return value.held if isinstance(value, OnNPU) else value


def _make(op, *args, **kwargs):
    return OnNPU(op(*args, **tree_map(_on_host, kwargs)))


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def _autocast(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype("npu")
    with torch.autocast("npu", enabled=False):
        return op(*tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, args), **kwargs)


def _move_for_fsdp(parameters, buffers, device):
    """FSDP sets `.data`, which a real device allows and a tensor subclass does not."""
    for tensor in (*parameters, *buffers):
        if tensor.device.type == "cpu":
            moved = tensor.detach().to(device)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            torch.utils.swap_tensors(tensor, torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved)


def _gloo(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def nothing(*args, **kwargs):
    return None


class Stream:
    """All work is done at once, so there is never anything to wait for."""

    __init__ = wait_stream = wait_event = synchronize = nothing

    def record_event(self):
        return torch.cpu.Event()


def _device_module(module):
    """What torch and the trainer ask of `torch.npu`."""
    module.__dict__.update(
        dict.fromkeys(["manual_seed", "manual_seed_all", "empty_cache", "synchronize"], nothing),
        reset_peak_memory_stats=nothing,
        chosen=[],
        set_device=lambda device: module.chosen.append(device),
        current_device=lambda: 0,
        device_count=lambda: COUNT,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda: True,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        max_memory_allocated=lambda device: 2**20,
        Stream=Stream,
        current_stream=Stream,
        stream=lambda _: nullcontext(),
        Event=torch.cpu.Event,
    )
    return module


def install(package):
    """Do what importing torch_npu does: add the device, its autocast, "hccl" and the operators."""
    from tests.backends.npu import host

    package.npu = sys.modules["torch_npu.npu"] = _device_module(ModuleType("torch_npu.npu"))
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", package.npu)
    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for op in FACTORIES:
        kernels.impl(op, functools.partial(_make, op), "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in AUTOCAST:
        kernels.impl(op, functools.partial(_autocast, op), "AutocastPrivateUse1")
    dist.Backend.register_backend("hccl", _gloo, devices=["npu", "cpu"])
    _fsdp_init._move_states_to_device = _move_for_fsdp
    machine = host.simulated(os.environ["PRETEND_CHIP"], device_type="npu")
    package.calls = machine.__enter__()
    _alive.extend([kernels, others, machine])


def package(folder, chip):
    """The environment of a process in which `import torch_npu` installs the pretend device."""
    Path(folder, "torch_npu").mkdir()
    Path(folder, "torch_npu", "__init__.py").write_text(
        "import sys\nfrom tests.backends.npu.device import install\ninstall(sys.modules[__name__])\n"
    )
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[3])])
    return os.environ | {"PYTHONPATH": path, "PRETEND_CHIP": chip}
