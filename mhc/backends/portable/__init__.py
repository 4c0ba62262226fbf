"""Plain PyTorch, for any device and dtype. These functions define what every other back end computes."""

from mhc.backends import interface
from mhc.backends.portable.experts import grouped_mm, grouped_mm_weight, swiglu, swiglu_backward
from mhc.backends.portable.quantized import quantize_rows, quantize_weight, quantized_mm
from mhc.backends.portable.routing import combine, combine_backward, dispatch
from mhc.backends.portable.stochastic import sinkhorn, sinkhorn_backward
from mhc.backends.portable.streams import (
    mix_backward,
    read,
    read_backward,
    write,
    write_backward,
    write_read,
    write_read_backward,
)

OPS = tuple(interface.OPS)

__all__ = [
    "OPS",
    "combine",
    "combine_backward",
    "dispatch",
    "grouped_mm",
    "grouped_mm_weight",
    "mix_backward",
    "quantize_rows",
    "quantize_weight",
    "quantized_mm",
    "read",
    "read_backward",
    "sinkhorn",
    "sinkhorn_backward",
    "swiglu",
    "swiglu_backward",
    "write",
    "write_backward",
    "write_read",
    "write_read_backward",
]
