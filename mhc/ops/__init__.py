"""Each op once: argument checks, autograd and `torch.library` registration. A back end does the arithmetic."""

from mhc.ops.experts import grouped_linear, linear, swiglu
from mhc.ops.init_routing import moe_init_routing_quant
from mhc.ops.routed import routed_swiglu
from mhc.ops.routing import Dispatched, combine, dispatch
from mhc.ops.stochastic import sinkhorn, sinkhorn_knopps
from mhc.ops.streams import read_streams, write_streams

__all__ = [
    "Dispatched",
    "combine",
    "dispatch",
    "grouped_linear",
    "linear",
    "moe_init_routing_quant",
    "read_streams",
    "routed_swiglu",
    "sinkhorn",
    "sinkhorn_knopps",
    "swiglu",
    "write_streams",
]
