"""Argument checks that several ops and layers share. Only `within` looks at a tensor's values."""

import math
import operator
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from mhc import private
from mhc.errors import UsageError

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def integer(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral | torch.SymInt) or not least <= value <= most:  # type: ignore[operator]
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise UsageError(f"{name} must be a whole number {span}, not {value!r}")


def index(name: str, value: Any) -> int:
    """A whole number of any type, such as NumPy's or a tensor with one element, as an int."""
    try:
        return value if isinstance(value, int | torch.SymInt) else operator.index(value)  # type: ignore[return-value]
    except TypeError as error:
        raise UsageError(f"{name} takes whole numbers, not {value!r}") from error


def number(name: str, value: object, *, zero: bool = False) -> None:
    """A finite number above zero, or at zero if that is allowed."""
    valid = isinstance(value, Real) and not isinstance(value, bool) and 0 <= value < math.inf  # type: ignore[operator]
    if not valid or (value == 0 and not zero):
        raise UsageError(f"{name} must be a number {'of 0 or more' if zero else 'above 0'}, not {value!r}")


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise UsageError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def floating(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.dtype not in FLOATS:
        raise UsageError(f"{name} must be fp32, bf16, fp16 or fp64, not {tensor.dtype}")


def readable(tensor: Tensor) -> bool:
    """Whether a check can look at this tensor's values, with no host sync and nothing tracing."""
    plain = type(tensor) is Tensor and tensor.device.type == "cpu"
    return (
        not torch.compiler.is_compiling() and plain and not private.transforming() and not private.intercepted([tensor])
    )


def indices(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.dtype not in (torch.int32, torch.int64):
        raise UsageError(f"{name} must be int32 or int64, not {tensor.dtype}")


def shape(name: str, tensor: Tensor, expected: Sequence[int], beside: Tensor) -> None:
    """The tensor has this shape, and is on the same device as `beside`."""
    if tuple(tensor.shape) != tuple(expected):
        raise UsageError(f"{name} must have shape {list(expected)}, not {list(tensor.shape)}")
    if tensor.device != beside.device:
        raise UsageError(f"{name} is on {tensor.device}, but the input is on {beside.device}")


def matrix(name: str, tensor: Tensor, axes: str) -> None:
    """Two axes, of which the second is not empty."""
    if tensor.ndim != 2 or tensor.shape[1] == 0:
        raise UsageError(f"{name} must have shape {axes}, not {list(tensor.shape)}")


def tokens(x: Tensor, expert_idx: Tensor) -> None:
    floating("x", x)
    matrix("x", x, "[tokens, dim]")
    indices("expert_idx", expert_idx)
    matrix("expert_idx", expert_idx, "[tokens, top_k]")
    shape("expert_idx", expert_idx, (x.shape[0], expert_idx.shape[1]), x)


def within(name: str, ids: Tensor, least: int, count: int) -> None:
    """Each id names one of `count` things or, if `least` is -1, none. Off the CPU this is a host sync."""
    low, high = torch.stack(ids.aminmax()).tolist() if ids.numel() else (0, -1)
    if low < least or high >= count:
        span = f"from 0 to {count - 1}{', or -1 for none' if least < 0 else ''}"
        raise UsageError(f"{name} holds {low if low < least else high}, but must be {span}")
