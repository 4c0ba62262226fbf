"""Mocks of the experts' operators, from the vendor's documents. Where those are silent, they refuse."""

import numpy as np
import torch

from tests.backends.npu.arrays import FLOAT, FP32, HALF, INT64, array, garbage, need, sigmoid, tensor

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# The schemas take a dtype as torch's number for it.
DTYPES = {1: torch.int8, 3: torch.int32, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16, 23: FP8[1], 24: FP8[0]}


def _gate_and_up(x):
    need(x.is_contiguous(), "the input must be contiguous")
    return np.split(array("self", x, FLOAT, None, None), 2, axis=1)


def swiglu(x):
    gate, up = _gate_and_up(x)
    return tensor(gate * sigmoid(gate) * up, x.dtype)


def swiglu_backward(grad_output, x):
    gate, up = _gate_and_up(x)
    grad, share = array("grad_output", grad_output, [x.dtype], *gate.shape), sigmoid(gate)
    return tensor(np.hstack([grad * up * share * (1 + gate * (1 - share)), grad * gate * share]), x.dtype)


def dynamic_quant(x, *, dst_type=1, chip):
    """It multiplies by the reciprocal, rounds ties to even, and has no guard for a row of zeros."""
    need(x.ndim >= 2, "the input must have two axes or more")
    values, dtype = array("input", x, HALF, *x.shape), DTYPES[dst_type]
    need(dtype == torch.int8 or (dtype in FP8 and chip == "950"), f"the {chip} does not quantise to {dtype}")
    largest = np.float32(127 if dtype == torch.int8 else torch.finfo(dtype).max)
    factors = largest / np.abs(values).max(-1, keepdims=True)
    exact = values * factors
    if dtype == torch.int8:
        exact = np.where(np.isfinite(exact), np.rint(exact), garbage((), np.int8))
    return tensor(exact, dtype), tensor(1 / factors[..., 0])


def grouped_matmul(
    x,
    weight,
    *,
    scale=None,
    per_token_scale=None,
    group_list=None,
    split_item=0,
    group_type=None,
    group_list_type=0,
    output_dtype=None,
    chip,
):
    need(len(x) == len(weight) == 1 and split_item in (2, 3), "the mock takes and gives single tensors")
    need(group_type in (0, 2), "group_type must be 0 or 2")
    (x,), (weight,) = x, weight
    left = array("x", x, (*FLOAT, torch.int8, *(FP8 if chip == "950" else ())), None, None)
    groups = array("group_list", group_list, INT64, None)
    need(len(groups) <= 1024 and (group_list_type == 0 or len(groups) > 1), "wrong number of groups")
    ends = groups.cumsum() if group_list_type == 1 else groups
    spans = [slice(*span) for span in zip([0, *ends[:-1]], ends, strict=True)]
    need(all(span.start <= span.stop for span in spans), "a group has a negative size")
    need(ends[-1] == left.shape[group_type // 2], "the groups must cover every row")
    need(max(left.shape[1 - group_type // 2], weight.shape[-1]) < 65536, "K and N must be under 65536")
    dtype = x.dtype if output_dtype is None else DTYPES[output_dtype]
    scale_dtypes = [None if scales is None else scales[0].dtype for scales in (scale, per_token_scale)]
    need(
        (*scale_dtypes, dtype) in _results(x.dtype, chip),
        f"the {chip} makes no {dtype} of {x.dtype} and {scale_dtypes}",
    )
    if group_type == 2:
        need(x.dtype in FLOAT, "the mock, like every chip for int8, has no quantised weight gradient")
        need(x.T.is_contiguous() and weight.is_contiguous(), "x must be a transposed view, and weight not")
        right = array("weight", weight, [x.dtype], left.shape[1], None)
        return [tensor([left[:, span] @ right[span] for span in spans], dtype)]  # Every chip zeroes an empty group.

    need(x.is_contiguous() and (weight.is_contiguous() or weight.mT.is_contiguous()), "wrong layout")
    right = array("weight", weight, [x.dtype], len(spans), left.shape[1], None)
    if x.dtype == torch.int8:  # float64 holds the int32 sums exactly.
        left, right = left.astype(np.float64), right.astype(np.float64)
    sums = [left[span] @ matrix for span, matrix in zip(spans, right, strict=True)]
    if scale is None:
        return [tensor(np.vstack(sums), dtype)]
    columns = array("scale", scale[0], FLOAT, len(spans), right.shape[2])
    rows = array("per_token_scale", per_token_scale[0], FP32, len(left))
    scaled = np.vstack([part.astype(np.float32) * factors for part, factors in zip(sums, columns, strict=True)])
    return [tensor(scaled * rows[:, None], dtype)]


def _results(operands, chip):
    """The dtypes of scale, per_token_scale and the result that go together."""
    fp32, bf16 = torch.float32, torch.bfloat16
    if operands in FLOAT:
        return [(None, None, operands)]
    if operands in FP8:
        return [(fp32, fp32, dtype) for dtype in FLOAT]
    everywhere = [(None, None, torch.int32), (bf16, fp32, bf16), (fp32, fp32, torch.float16)]
    return [*everywhere, (fp32, fp32, bf16)] if chip == "950" else everywhere
