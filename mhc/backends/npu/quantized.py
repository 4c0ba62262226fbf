"""Grouped matmuls on int8 operands, and on fp8 ones on the 950. Shapes are those of `portable.quantized`."""

import torch
from torch import Tensor

from mhc.backends import portable
from mhc.backends.interface import CODE_DTYPES, HALF
from mhc.backends.npu.experts import BY_ROWS, group_ends, grouped
from mhc.backends.npu.routing import clear_unscaled
from mhc.backends.npu.vendor import operator, platform, unless_empty
from mhc.backends.portable.routing import row_experts

quantize_weight = portable.quantize_weight  # Master weights are fp32, which the vendor's quantiser does not take.


@unless_empty
def quantize_rows(rows: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    if rows.dtype not in HALF:
        return portable.quantize_rows(rows, quant)
    codes, scales = operator("npu_dynamic_quant")(rows, dst_type=CODE_DTYPES[quant])
    clear_unscaled(codes.view(torch.int8), scales)
    return codes, scales


@unless_empty
def quantized_mm(
    codes: Tensor, scales: Tensor, weight_codes: Tensor, weight_scales: Tensor, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    ends = group_ends(counts[:-1], len(codes))  # The last expert also takes the rows that are nobody's.
    if codes.dtype == torch.int8 and dtype == torch.float32:  # No chip scales int32 sums to fp32 itself.
        sums = grouped(codes, weight_codes, ends, BY_ROWS, output_dtype=torch.int32)
        by_row = weight_scales.index_select(0, row_experts(counts, len(codes)))
        return sums.float().mul_(scales[:, None]).mul_(by_row)
    if dtype == torch.bfloat16 and platform().chip != "950":  # There a bf16 result needs bf16 weight scales.
        weight_scales = weight_scales.bfloat16()
    return grouped(
        codes, weight_codes, ends, BY_ROWS, scale=[weight_scales], per_token_scale=[scales], output_dtype=dtype
    )
