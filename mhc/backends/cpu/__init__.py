"""Fused CPU kernels: C++ with vector types and OpenMP, built for the host on first use and cached."""

from mhc.backends import interface
from mhc.backends.cpu.experts import swiglu, swiglu_backward
from mhc.backends.cpu.grouped import grouped_mm, grouped_mm_weight
from mhc.backends.cpu.loader import DTYPES, library
from mhc.backends.cpu.routing import combine, combine_backward, dispatch
from mhc.backends.cpu.streams import (
    mix_backward,
    read,
    read_backward,
    sinkhorn,
    sinkhorn_backward,
    write,
    write_backward,
)
from mhc.backends.interface import Call

OPS = tuple(op for op in interface.OPS if op not in ("write_read", "quantized_mm"))
STREAM_OPS = ("sinkhorn", "read_streams", "write_streams")

__all__ = [
    "OPS",
    "combine",
    "combine_backward",
    "dispatch",
    "grouped_mm",
    "grouped_mm_weight",
    "limit",
    "load",
    "mix_backward",
    "read",
    "read_backward",
    "sinkhorn",
    "sinkhorn_backward",
    "swiglu",
    "swiglu_backward",
    "write",
    "write_backward",
]


def limit(call: Call) -> str | None:
    if call.device.type != "cpu":
        return f"the tensors are on {call.device.type}, not the CPU"
    if call.dtype not in DTYPES:
        return f"it takes fp32, bf16 and fp16, not {call.dtype}"
    if call.op in STREAM_OPS and not 2 <= call.streams <= 16:
        return f"it takes 2 to 16 streams, not {call.streams}"
    return None


def load(call: Call) -> None:
    if call.op in STREAM_OPS:
        library("streams", call.streams)
    else:
        library({"swiglu": "experts", "grouped_mm": "grouped"}.get(call.op, "routing"))
