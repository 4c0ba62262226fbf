"""Each op once: argument checks, autograd and `torch.library` registration. A back end does the arithmetic."""

from mhc.ops.dense.linear import linear
from mhc.ops.moe.experts import grouped_linear, swiglu
from mhc.ops.moe.init_routing import moe_init_routing_quant
from mhc.ops.moe.lora import LoRA
from mhc.ops.moe.routed import routed_swiglu
from mhc.ops.moe.routing import Dispatched, combine, dispatch
from mhc.ops.streams.read_write import read_streams, write_streams
from mhc.ops.streams.sinkhorn import sinkhorn, sinkhorn_knopps

__all__ = [
    "Dispatched",
    "LoRA",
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
