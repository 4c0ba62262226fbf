"""Building the C++ sources on first use, and calling into them."""

import ctypes
import functools
import warnings
from pathlib import Path

import torch
from torch import Tensor

from mhc.backends.cpu.cache import cached_library
from mhc.backends.cpu.compiler import Compiler, find_compiler
from mhc.backends.interface import UnavailableError

SOURCES = Path(__file__).parent / "kernels"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of the kernels' `Dtype`
Argument = Tensor | torch.dtype | int | float | None


@functools.cache
def compiler() -> Compiler:
    found = find_compiler()
    if "-fopenmp" not in found.options:
        message = f"mhc: {found.version} has no OpenMP, so the CPU kernels use one thread. Set CXX to one that has."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return found


def library(name: str, streams: int = 0) -> ctypes.CDLL:
    """The kernels of `kernels/NAME.cpp`. Each stream count gets its own build, with its loops unrolled."""
    built = _library_or_fault(name, streams)
    if isinstance(built, str):
        raise UnavailableError(built)
    return built


@functools.cache
def _library_or_fault(name: str, streams: int) -> ctypes.CDLL | str:
    source, defines = SOURCES / f"{name}.cpp", [f"-DSTREAMS={streams}"] if streams else []
    try:
        key = compiler().key([source, *SOURCES.glob("*.h")], defines)
        return cached_library(key, functools.partial(compiler().build, source, defines))
    except (UnavailableError, OSError) as error:
        return str(error)


def threads_for(data: Tensor) -> int:
    """PyTorch's thread count, or one for work too small to repay waking the others."""
    return torch.get_num_threads() if data.numel() >= 2**15 else 1


def launch(kernel: "ctypes._NamedFuncPointer", *arguments: Argument) -> None:
    """Tensors, which must be contiguous, go as pointers; ints as int64_t; floats as float."""
    kernel(*map(_to_c, arguments))


def _to_c(value: Argument) -> ctypes.c_void_p | ctypes.c_int64 | ctypes.c_float:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, torch.dtype):
        return ctypes.c_int64(DTYPES.index(value))
    return ctypes.c_void_p(None if value is None else value.data_ptr())
