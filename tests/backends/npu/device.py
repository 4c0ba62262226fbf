"""A mock `npu` device for a whole process. Its tensors hold CPU memory, and it refuses what `rules` says.

Nothing here can be undone, so only a subprocess calls `install`, through the torch_npu that `package` writes.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map, tree_map_only

from tests.backends.npu import mock_dense, rules
from tests.backends.npu.arrays import need

aten = torch.ops.aten
FACTORIES = [
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
]
AUTOCAST = [aten.linear, aten.scaled_dot_product_attention, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm]
RESHAPES_IN_PLACE = {aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_}  # The first ends a vector's matmul.
WAIT = torch.ops._c10d_functional.wait_tensor
_alive = []  # Registrations last as long as their objects do.


class OnNPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        need(held.dtype != torch.float64, "an NPU has no fp64")
        torch.npu.init()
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
        if op.namespace in ("mhc", "_c10d_functional"):  # Their code must see the device.
            results = op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1), *args, **kwargs)
            if op.namespace == "mhc" or op.overloadpacket is WAIT:
                return results
            return tree_map_only(torch.Tensor, WAIT, results)  # A later wait, on a view, would not find the work.
        if op.namespace == "aten" and op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            return op.decompose(*args, **kwargs)  # Within an op, it arrives whole.
        _check(op, args, kwargs)
        given = {id(_on_host(tensor)): tensor for tensor in rules.tensors_in(args, kwargs)}
        given = given if op._schema.is_mutable or op.namespace == "c10d" else {}
        if op.namespace == "c10d":
            args = [_over_gloo(arg) if _is_group(arg) else arg for arg in args]
        leaves_device = kwargs.get("device") is not None and kwargs["device"].type != "npu"
        kernel = _fused_adamw if op is aten._fused_adamw_.default else op
        results = kernel(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        if op.overloadpacket in RESHAPES_IN_PLACE:
            _take_shape(args[0])
        if leaves_device:
            return results
        return tree_map_only(torch.Tensor, lambda t: given[id(t)] if id(t) in given else cls(t), results)


def _check(op, args, kwargs):
    try:
        with torch.npu.launching():
            rules.check(os.environ["MOCK_CHIP"].partition("+")[0], op, args, kwargs)
    except RuntimeError as error:
        print(error, file=sys.stderr)  # On a device made in Python, backward loses the exception.
        raise


def _take_shape(tensor):
    with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        tensor.as_strided_(tensor.held.shape, tensor.held.stride(), tensor.held.storage_offset())


def _fused_adamw(*args, **kwargs):
    sys.modules["torch_npu"].calls.append(("_fused_adamw_", args, kwargs, None))
    mock_dense.fused_adamw(*args, **kwargs)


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


def _hccl(store, rank, size, timeout):
    need("HCCL_CONNECT_TIMEOUT" in os.environ, "HCCL would wait only 120 s for the other ranks")
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _is_group(value):
    return isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup"


def _over_gloo(boxed):
    """An "hccl" group serves the NPU alone, like the real one. This twin carries its tensors' CPU memory."""
    group = dist.ProcessGroup.unbox(boxed)
    twin, gloo = dist.ProcessGroup(group.rank(), group.size()), dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), gloo, group._get_backend(torch.device("npu")))
    twin._set_default_backend(gloo)
    return twin.boxed()


def install(package):
    """Do what importing torch_npu does: add the device, its autocast, "hccl" and the operators."""
    from tests.backends.npu import host

    machine = host.simulated(os.environ["MOCK_CHIP"], device_type="npu")
    package.calls, package.npu = machine.__enter__(), sys.modules["torch_npu.npu"]
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", package.npu)
    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for op in FACTORIES:
        kernels.impl(op, functools.partial(_make, op), "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in AUTOCAST:
        kernels.impl(op.default, functools.partial(_autocast, op.default), "AutocastPrivateUse1")
    dist.Backend.register_backend("hccl", _hccl, devices=["npu"])
    _fsdp_init._move_states_to_device = _move_for_fsdp
    _alive.extend([kernels, others, machine])


def package(folder, chip):
    """The environment of a process in which `import torch_npu` installs the mock device."""
    Path(folder, "torch_npu").mkdir(exist_ok=True)
    Path(folder, "torch_npu", "__init__.py").write_text(
        "import sys\nfrom tests.backends.npu.device import install\ninstall(sys.modules[__name__])\n"
    )
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[3])])
    return os.environ | {"PYTHONPATH": path, "MOCK_CHIP": chip}


def run(folder, chip, *arguments, **variables):
    """Run Python with these arguments on a machine with this chip, and return what it printed."""
    command, environment = [sys.executable, *map(str, arguments)], package(folder, chip) | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "mhc: " not in done.stderr, done.stderr  # The warning of a fallback.
    return done.stdout
