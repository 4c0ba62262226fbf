"""Which calls the vendor's operators take: `limit` judges dtype and shape, `load` the chip and its software."""

from contextlib import suppress

import torch

from mhc.backends.interface import HALF, Call, UnavailableError, UnsupportedError
from mhc.backends.npu import routing, vendor

STREAMS = (4, 6, 8)
WIDTHS = range(512, 16384 + 1, 64)  # The vendor's documents disagree; all of them allow these.
MOST_READ_VALUES = 65535  # streams x width, on A2 and A3
MOST_ITERS = 100
# One under the vendor's figures: a spare expert takes the slots and rows that belong to nobody.
MOST_ROUTED_EXPERTS = 10240 - 1
MOST_GROUPS = 1024 - 1
MOST_MATRIX_SIDE = 65535
MOST_TOP_K = 512
MOST_SLOTS = 2**24 - 2

_SINKHORN = ("npu_mhc_sinkhorn", "npu_mhc_sinkhorn_backward")


def limit(call: Call) -> str | None:
    if call.device.type != vendor.DEVICE_TYPE:
        return f"the tensors are on {call.device}, not on an NPU"
    if call.dtype == torch.float64:
        return "the NPU has no fp64"
    return _LIMITS[call.op](call)


def load(call: Call) -> None:
    found = vendor.platform()
    if call.quant == "fp8" and not found.has_fp8:
        raise UnsupportedError(f"fp8 needs an Ascend 950, and this {found.chip} has no fp8: use int8")
    for name in _operators(call, found.chip):
        vendor.operator(name)
    capped = call.op == "dispatch" and call.bins is not None and call.bins.capacity is not None
    if capped and call.quant in routing.UNTOUCHED and not found.cann_from(9, 0):
        raise UnavailableError(f"a capacity for unquantised rows needs CANN 9.0 or later, not {found.cann!r}")


def _operators(call: Call, chip: str) -> tuple[str, ...]:
    """All that forward and backward will call: some releases have an operator but not its gradient."""
    if call.op == "dispatch":
        assert call.bins is not None
        return ("npu_moe_init_routing_v2" if routing.needs_v2(call.bins, call.quant) else "npu_moe_init_routing_quant",)
    if call.op == "combine" and chip == "950":
        return ("npu_moe_finalize_routing", "npu_moe_token_unpermute_grad")
    return {
        "sinkhorn": _SINKHORN,
        "read_streams": ("npu_mhc_pre", "npu_mhc_pre_backward", "npu_mhc_post_backward", *_SINKHORN),
        "write_streams": ("npu_mhc_post", "npu_mhc_post_backward"),
        "combine": ("npu_moe_token_unpermute", "npu_moe_token_unpermute_grad"),
        "swiglu": ("npu_swiglu", "npu_swiglu_backward"),
        "grouped_mm": ("npu_grouped_matmul",),
        "quantized_mm": ("npu_grouped_matmul", "npu_dynamic_quant"),
    }[call.op]


def _over(what: str, value: int, most: int) -> str | None:
    return f"it takes at most {most} {what}, not {value}" if value > most else None


def _streams(call: Call) -> str | None:
    return None if call.streams in STREAMS else f"it takes 4, 6 or 8 streams, not {call.streams}"


def _sinkhorn(call: Call) -> str | None:
    return _streams(call) or _over("Sinkhorn rounds", call.iters, MOST_ITERS)


def _write(call: Call) -> str | None:
    if call.dtype not in HALF:
        return f"it takes bf16 or fp16 streams, and {call.dtype} ones are never narrowed to fit"
    if call.dim not in WIDTHS:
        return f"it takes widths that are multiples of {WIDTHS.step} from {WIDTHS[0]} to {WIDTHS[-1]}, not {call.dim}"
    return _streams(call)


def _read(call: Call) -> str | None:
    if call.kind != "mhc":
        return f"it computes kind 'mhc', not {call.kind!r}"
    if wide := _over("values a token (streams x width) on A2 and A3", call.streams * call.dim, MOST_READ_VALUES):
        with suppress(UnavailableError):  # `load` reports that.
            if vendor.platform().chip != "950":
                return wide
    return _write(call) or _sinkhorn(call)


def _dispatch(call: Call) -> str | None:
    assert call.bins is not None
    if call.bins.capacity is not None and not 1 <= call.bins.capacity <= call.tokens:
        return f"it takes a capacity from 1 to the number of tokens, {call.tokens}, not {call.bins.capacity}"
    return _over("experts", call.bins.num_experts, MOST_ROUTED_EXPERTS)


def _combine(call: Call) -> str | None:
    return _over("experts a token", call.top_k, MOST_TOP_K) or _over("slots", call.tokens * call.top_k, MOST_SLOTS)


def _swiglu(call: Call) -> str | None:
    return "it has no clamp (swiglu_limit)" if call.clamped else None


def _grouped_mm(call: Call) -> str | None:
    side = max(call.dim, call.out_dim)
    return _over("experts", call.experts, MOST_GROUPS) or _over("inputs or outputs", side, MOST_MATRIX_SIDE)


_LIMITS = {
    "sinkhorn": _sinkhorn,
    "read_streams": _read,
    "write_streams": _write,
    "dispatch": _dispatch,
    "combine": _combine,
    "swiglu": _swiglu,
    "grouped_mm": _grouped_mm,
    "quantized_mm": _grouped_mm,
}
