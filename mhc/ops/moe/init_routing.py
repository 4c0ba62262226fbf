"""torch_npu's `npu_moe_init_routing_quant` on any device, so that code written for Ascend runs anywhere."""

import torch
from torch import Tensor

from mhc.errors import UsageError
from mhc.ops import checks
from mhc.ops.moe.routing import dispatch


def moe_init_routing_quant(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = 1024,
    expert_capacity: int = 0,
    expert_num: int = 256,
    drop_pad_mode: int = 0,
    expert_tokens_num_mode: int = 0,
    expert_tokens_before_capacity_flag: bool = False,
    quant_mode: int = 1,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Sort tokens by expert and quantise them to int8, with the vendor's arguments, defaults and results.

    x: [T, H], in fp16, bf16 or fp32. expert_idx: int32 [T, k], from 0 to `expert_num - 1`.
    quant_mode: 1 gives each row a scale, after smoothing by `scale` ([1, H] or [expert_num, H]) if given;
        0 is `round(x * scale + offset)` in fp16, with both of shape [1]. Both are fp32.
    drop_pad_mode: 0 keeps the first `active_num` rows, or all for 0. **The default drops all past 1,024.**
        1 gives each expert `expert_capacity` rows, from 1 to T, and ignores `active_num`.
    expert_tokens_num_mode: in mode 0, 1 asks for the experts' running counts and 2 for their counts.
    expert_tokens_before_capacity_flag: in mode 1, asks for the counts before any slot was dropped.

    Returns int8 rows, [rows, H] or [expert_num, expert_capacity, H]; each slot's row, int32 [T*k], or -1 past a
    capacity; the counts; the counts before capacity; and the fp32 scales, one a row. What was not asked for is None.
    Nothing has a gradient. New code is better served by `dispatch`.
    """
    _check_tensors(x, expert_idx, scale, offset)
    checks.integer("expert_num", expert_num)
    checks.one_of("drop_pad_mode", drop_pad_mode, (0, 1))
    checks.one_of("expert_tokens_num_mode", expert_tokens_num_mode, (0, 1, 2))
    checks.one_of("quant_mode", quant_mode, (0, 1))
    if drop_pad_mode == 1:
        checks.integer("expert_capacity", expert_capacity, 1, x.shape[0])
    else:
        checks.integer("active_num", active_num, 0)
    if quant_mode == 0:
        _check_static(x, scale, offset)
    compiling = torch.compiler.is_compiling()
    if not compiling and not x.is_meta:
        checks.within(f"with expert_num={expert_num}, expert_idx", expert_idx, 0, expert_num)

    routed = dispatch(
        x.detach(),
        expert_idx,
        expert_num,
        quant="int8" if quant_mode == 1 else "int8-static",
        scale=scale,
        offset=None if quant_mode == 1 else offset,
        capacity=expert_capacity if drop_pad_mode == 1 else None,
        check_ids=compiling,  # A graph cannot branch on the ids, but an op within it can.
    )
    if drop_pad_mode == 1:
        wanted = _count(expert_idx, expert_num) if expert_tokens_before_capacity_flag else None
        return routed.rows, routed.dest, None, wanted, routed.scales
    counts = routed.counts.cumsum(0, dtype=torch.int32) if expert_tokens_num_mode == 1 else routed.counts
    active = slice(active_num or None)
    scales = None if routed.scales is None else routed.scales[active]
    return routed.rows[active], routed.dest, counts if expert_tokens_num_mode else None, None, scales


def _count(expert_idx: Tensor, experts: int) -> Tensor:
    ids = expert_idx.flatten()
    return ids.new_zeros(experts).index_add_(0, ids, torch.ones_like(ids))


def _check_tensors(x: Tensor, expert_idx: Tensor, scale: Tensor | None, offset: Tensor | None) -> None:
    """As strict as the vendor, so that what runs here runs there."""
    checks.tokens(x, expert_idx)
    checks.one_of("x's dtype", x.dtype, (torch.float16, torch.bfloat16, torch.float32))
    if expert_idx.dtype != torch.int32:
        raise UsageError(f"expert_idx must be int32, not {expert_idx.dtype}: pass expert_idx.int()")
    for name, tensor in (("scale", scale), ("offset", offset)):
        if tensor is not None and getattr(tensor, "dtype", None) != torch.float32:
            raise UsageError(f"{name} must be an fp32 tensor, not {getattr(tensor, 'dtype', type(tensor).__name__)}")


def _check_static(x: Tensor, scale: Tensor | None, offset: Tensor | None) -> None:
    if scale is None or offset is None:
        raise UsageError("quant_mode=0 needs both scale and offset, each of shape [1]")
    checks.shape("scale", scale, (1,), x)
    checks.shape("offset", offset, (1,), x)
