"""Triton kernels for CUDA and ROCm. Triton itself is imported only when a kernel is first needed."""

import functools
import importlib
import os
import sys
from types import ModuleType
from typing import Any

import torch

from mhc.backends import interface
from mhc.backends.interface import HALF, Call, UnavailableError
from mhc.backends.triton.precision import projection_fault
from mhc.errors import require

OPS = (*interface.OPS, "route", "wide_matmul", "cross_entropy", "rotate_qk")
FUSES_EXPERTS = True
MOST_STREAMS = 16
MOST_EXPERTS = 1023  # of torch's grouped matmul
MOST_ROUTED_EXPERTS = 4096  # A token's scores are one tile.
MOST_ROUTED_SLOTS = 2**24  # They are counted in fp32.
MOST_INT8_TERMS = (2**31 - 1) // 127**2

_FUNCTIONS = {
    "doubly_stochastic": interface.OPS["sinkhorn"],
    "reading": ("read", "read_backward", "write_read", "write_read_backward"),
    "streams": interface.OPS["write_streams"],
    "router": interface.MODEL_OPS["route"],
    "router_matmul": interface.MODEL_OPS["wide_matmul"],
    "dispatching": interface.OPS["dispatch"],
    "combining": interface.OPS["combine"],
    "sorting": ("sort_slots",),
    "loss": interface.MODEL_OPS["cross_entropy"],
    "rotary": interface.MODEL_OPS["rotate_qk"],
    "activation": (*interface.OPS["swiglu"], "quantized_swiglu", "slot_swiglu_backward"),
    "products": ("grouped_mm", "grouped_mm_weight", "quantized_mm"),
    "quantizing": ("quantize_rows", "quantize_weight"),
}


def limit(call: Call) -> str | None:
    if call.device.type != "cuda" and not (call.device.type == "cpu" and _interpreter_asked()):
        return f"it takes CUDA or ROCm tensors (CPU ones with TRITON_INTERPRET=1), not {call.device.type} ones"
    if call.dtype not in (torch.float32, *HALF):
        return f"it takes fp32, bf16 or fp16, not {call.dtype}"
    if call.streams > MOST_STREAMS:
        return f"it takes at most {MOST_STREAMS} streams, not {call.streams}"
    if call.op == "route" and (call.dim > MOST_ROUTED_EXPERTS or call.tokens * call.top_k > MOST_ROUTED_SLOTS):
        return f"it routes at most {MOST_ROUTED_SLOTS:,} slots to at most {MOST_ROUTED_EXPERTS:,} experts"
    if call.op == "wide_matmul" and call.dtype != torch.bfloat16:
        return f"it projects bf16 tokens, not {call.dtype} ones"
    if call.op == "grouped_mm" and call.experts > MOST_EXPERTS:
        return f"torch's grouped matmul takes at most {MOST_EXPERTS} experts, not {call.experts}"
    if call.op == "quantized_mm" and call.quant == "int8" and call.dim > MOST_INT8_TERMS:
        return f"int32 holds a sum of at most {MOST_INT8_TERMS} int8 products, not {call.dim}"
    return None


def load(call: Call) -> None:
    _load(call.device).prepare(sys.modules[__name__], call)


def fault(call: Call) -> str | None:
    return projection_fault(sys.modules[__name__], call)


def _interpreter_asked() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")


@functools.cache
def _load(device: torch.device) -> ModuleType:
    """Import the kernels, and return the module that tunes them."""
    if device.type == "cuda" and not torch.version.hip and (found := torch.cuda.get_device_capability(device)) < (8, 0):
        raise UnavailableError(f"it needs compute capability 8.0 or later, and {device} has {found[0]}.{found[1]}")
    try:
        require("triton", "triton")
        for name in _FUNCTIONS:
            importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        raise UnavailableError(str(error)) from error
    if device.type == "cpu" and not importlib.import_module(f"{__name__}.arithmetic").INTERPRETED:
        raise UnavailableError("TRITON_INTERPRET=1 came too late: set it before Python starts")
    return importlib.import_module(f"{__name__}.tuning")


def __getattr__(name: str) -> Any:
    for module, functions in _FUNCTIONS.items():
        if name in functions:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
