"""An H100 that computes nothing, and keeps a list of what it is asked to do. Import this before torch.

CUDA tensors are fake, so the code takes its CUDA branches at any size. CPU tensors stay real. A launch is a Triton
kernel, or a torch op that writes to the device. Its bytes are those of its tensors, as if there were no cache.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch


def _load_accelerator() -> ctypes.CDLL:
    """torch looks for its accelerator once, as it is imported."""
    root, source = Path(importlib.util.find_spec("torch").origin).parent, Path(__file__).with_suffix(".cpp")
    if "torch" in sys.modules:
        raise ImportError("import traffic_device before torch")
    key = hashlib.sha256(source.read_bytes() + f"{root} {importlib.metadata.version('torch')}".encode()).hexdigest()
    library = source.parents[1] / "build" / f"traffic-{key[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        links = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
        build = [os.environ.get("CXX", "c++"), "-std=c++20", "-fPIC", "-shared", f"-I{root}/include"]
        subprocess.run([*build, source, *links, "-o", partial], check=True)
        partial.replace(library)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


_accelerator = _load_accelerator()
# ruff: noqa: E402

import torch
import torch._dynamo  # It asks about the GPU when it is imported, so that must come before there is one.
import triton
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_accelerator.install_device()
aten = torch.ops.aten
NO_KERNEL = {"_unsafe_view", "lift_fresh", "record_stream"}
OVERWRITES = {"copy_", "fill_", "zero_"}  # These do not read their first argument,
LOOKS_UP = {"embedding", "gather", "index", "index_select"}  # and these read only as much of it as they write.
# Their result's size depends on the data, or they check their input on the host.
SYNCS = {"bincount", "histc", "masked_select", "nonzero", "unique_consecutive", "unique_dim", "_unique2"}


class Work(NamedTuple):
    name: str
    launches: int = 0
    bytes: int = 0
    syncs: int = 0
    uploads: int = 0  # copies from the host, which a CUDA graph would repeat from the same address


def tensors_in(*trees: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def bytes_of(*trees: object) -> int:
    """A broadcast axis counts once."""
    unique = (
        (t, [n if step else min(n, 1) for n, step in zip(t.shape, t.stride(), strict=True)]) for t in tensors_in(trees)
    )
    return sum(tensor.element_size() * torch.Size(shape).numel() for tensor, shape in unique)


@functools.cache
def _is_composite(op: torch._ops.OpOverload) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA"))


def _ones(tensor: Tensor) -> Tensor:
    return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")


class Device(TorchDispatchMode):
    """`work` lists what was asked. Whatever the host reads from the device is 1."""

    def __init__(self) -> None:
        super().__init__()
        self.work: list[Work] = []
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        given, target = tensors_in(args, kwargs), kwargs.get("device")
        if op.namespace == "prim" or not (any(t.is_cuda for t in given) or (target and target.type == "cuda")):
            return op(*args, **kwargs)
        if op.namespace == "mhc":  # Its body, and not the fake that the compiler gets.
            rest = [argument.default_value for argument in op._schema.arguments[len(args) :]]
            with self:
                return torch._library.custom_ops.OPDEFS[op.name()]._init_fn(*args, *rest, **kwargs)
        if _is_composite(op):  # Within an op of ours nothing has taken it apart, and `to` would pass for a view.
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if name in ("_local_scalar_dense", "equal"):
            self.work.append(Work(name, syncs=1))
            return name == "equal" or _ones(args[0]).item()
        if name == "_to_copy" and target and target.type == "cpu":
            self.work.append(Work("copy to the host", syncs=1))
            return _ones(args[0]).to(kwargs.get("dtype") or args[0].dtype)
        if name == "copy_" and not args[0].is_cuda:
            self.work.append(Work("copy to the host", syncs=1))
            return args[0].fill_(1)
        if name in ("_to_copy", "copy_") and not (source := args[name == "copy_"]).is_cuda:
            waits = not (source.is_pinned() and (kwargs.get("non_blocking") or any(args[2:])))
            self.work.append(Work("copy from the host", syncs=waits, uploads=1))
            return args[0] if name == "copy_" else self._like(source, kwargs.get("dtype"))
        indices = tensors_in(args[1]) if name in ("index", "index_put", "index_put_") else []
        unsized = op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
        if name in SYNCS or unsized or any(index.dtype == torch.bool or not index.is_cuda for index in indices):
            self.work.append(Work(name, syncs=1))
            result = args[0] if name.endswith("_") else op(*tree_map_only(Tensor, _ones, args), **kwargs)
            result = result if name.endswith("_") else tree_map_only(Tensor, self._like, result)
        elif op is aten.addmm.dtype_out:  # torch 2.11 cannot fake it.
            result = kwargs["out"]
        else:
            with self.fake:
                result = op(*args, **kwargs)
        if not (op.is_view or "empty" in name or name in NO_KERNEL or torch.Tag.inplace_view in op.tags):
            self._count(name, args, {key: value for key, value in kwargs.items() if key != "out"}, result)
        return result

    def _like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        with self.fake:
            return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cuda")

    def _count(self, name: str, args: tuple, kwargs: dict, result: object) -> None:
        launches, moved = 1, bytes_of(args, kwargs, result)
        if name.startswith(("_foreach", "_fused_adam")) and result is None:
            moved += bytes_of(args[0])
        elif not tensors_in(result):
            return
        elif name in OVERWRITES or name.startswith("new_") or name.endswith("_like"):
            moved -= bytes_of(args[0])
        elif name in LOOKS_UP:
            moved = 2 * bytes_of(result)
        elif name == "scatter_":
            moved = 4 * bytes_of(args[2])
        elif name == "_fused_rms_norm_backward":  # One kernel for each of its two gradients.
            launches, moved = 2, moved + bytes_of(args[:2])
        self.work.append(Work(name, launches, moved))

    def launch(self, kernel: triton.JITFunction, *args: object, **kwargs: object) -> None:
        name = kernel.fn.__name__  # The one that clears unused rows touches none when every row is used.
        self.work.append(Work(name, 1, 0 if name.startswith("clear") else bytes_of(args, kwargs)))


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """The kernel that a CUDA build would choose. A CPU build has none, and would count the plain formula."""
    if torch.is_autocast_enabled("cuda"):
        q, k, v = (part.to(torch.get_autocast_dtype("cuda")) for part in (q, k, v))
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    bias = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype).expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]


def _pinned(tensor: Tensor, *_: object) -> Tensor:
    copy = tensor.clone()
    copy.untyped_storage().pinned = True
    return copy


@contextmanager
def fake_gpu() -> Iterator[Device]:
    """Within this, "cuda" is the `Device`. Its kernels are Triton's, with default tiles and no first-use check."""
    device = Device()
    replaced = {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.is_bf16_supported": lambda *_, **__: True,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.get_device_capability": lambda *_: (9, 0),
        "torch.cuda.get_device_name": lambda *_: "NVIDIA H100 80GB HBM3",
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.device_of": lambda _: nullcontext(),
        "torch.cuda._exchange_device": lambda _: -1,
        "torch.cuda._maybe_exchange_device": lambda _: -1,
        "torch._subclasses.fake_tensor.init_gpu_context": lambda _: None,
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch.nn.functional.scaled_dot_product_attention": _attention,
        "torch.Tensor.pin_memory": _pinned,
        "torch.Tensor.is_pinned": lambda tensor: hasattr(tensor.untyped_storage(), "pinned"),
        "triton.JITFunction.run": lambda *args, **kwargs: device.launch(*args, **kwargs),
    }
    with ExitStack() as stack:
        for name, replacement in replaced.items():
            stack.enter_context(patch(name, replacement))
        stack.enter_context(patch.object(FakeTensor, "data_ptr", lambda _: 0))
        stack.enter_context(patch.object(FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist()))
        stack.enter_context(patch.dict(os.environ, MHC_BACKEND="triton", MHC_TUNE="0"))
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_rms_norm", "CUDA"):
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            library.impl("_fused_rms_norm", lambda *_: NotImplemented, "CUDA")  # Or it would count as its parts.
        torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device="cuda")` then shows as a copy.
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(device)
