"""Mocks of the routing operators, from the vendor's documents.

Where the documents are silent, they do the least convenient thing: refuse, or return garbage.
"""

import numpy as np
import torch

from tests.backends.npu.arrays import FLOAT, FP32, INT32, array, garbage, need, tensor


def _slots(x, expert_idx, expert_num, dtypes=FLOAT):
    """Each slot's token [T*k, H] and expert [T*k]."""
    tokens = array("x", x, dtypes, None, None)
    ids = array("expert_idx", expert_idx, INT32, len(tokens), None)
    need(0 < expert_num <= 10240, "expert_num must be from 1 to 10240")
    need(ids.min() >= 0 and ids.max() < expert_num, "ids must be from 0 to expert_num - 1")
    return np.repeat(tokens, ids.shape[1], axis=0), ids.ravel()


def _place(ids, start, end, capacity):
    """Each slot's row or -1, and each expert's number of slots."""
    dest, counts = np.full(len(ids), -1), []
    for expert in range(start, end):
        (slots,) = np.nonzero(ids == expert)
        first = sum(counts) if capacity is None else expert * capacity
        dest[slots[:capacity]] = first + np.arange(len(slots[:capacity]))
        counts.append(len(slots))
    return dest, np.array(counts)


def _scatter(values, dest, size, padded):
    rows = (np.zeros if padded else garbage)((size, *values.shape[1:]), values.dtype)
    rows[dest[dest >= 0]] = values[dest >= 0]
    return rows


def _dynamic(values, scale, experts, local):
    """Ties go away from zero, and a row of zeros is divided by its scale of 0."""
    if scale is not None:
        need(len(scale) in (1, experts), "scale must have one row, or one for each expert")
        smoothing = array("scale", scale, FP32, None, values.shape[1])
        values = values * smoothing[np.clip(local, 0, len(smoothing) - 1)]
    scales = np.abs(values).max(1) / np.float32(127)
    exact = (values / scales[:, None]).astype(np.float64)
    codes = np.clip(np.trunc(exact + np.copysign(0.5, exact)), -128, 127)
    return np.where(np.isfinite(exact), codes, garbage((), np.int8)).astype(np.int8), scales


def _static(values, scale, offset):
    scale, offset = (array(*named, FP32, 1).astype(np.float16) for named in (("scale", scale), ("offset", offset)))
    return np.clip(np.rint(values.astype(np.float16) * scale + offset), -128, 127).astype(np.int8)


def _capacity(drop_pad_mode, expert_capacity, tokens):
    need(drop_pad_mode in (0, 1), "drop_pad_mode must be 0 or 1")
    need(drop_pad_mode == 0 or 1 <= expert_capacity <= tokens, "expert_capacity must be from 1 to T")
    return expert_capacity if drop_pad_mode else None


def init_routing_quant(
    x,
    expert_idx,
    *,
    scale=None,
    offset=None,
    active_num=1024,
    expert_capacity=0,
    expert_num=256,
    drop_pad_mode=0,
    expert_tokens_num_mode=0,
    expert_tokens_before_capacity_flag=False,
    quant_mode=1,
):
    need(quant_mode in (0, 1) and expert_tokens_num_mode in (0, 1, 2), "unknown mode")
    values, ids = _slots(x, expert_idx, expert_num)
    capacity = _capacity(drop_pad_mode, expert_capacity, len(x))
    dest, counts = _place(ids, 0, expert_num, capacity)
    codes, scales = _dynamic(values, scale, expert_num, ids) if quant_mode else (_static(values, scale, offset), None)
    if capacity:
        size = kept = expert_num * capacity
    else:
        need(active_num >= 0, "active_num must not be negative")
        size, kept = len(ids), active_num or len(ids)
    rows = tensor(_scatter(codes, dest, size, capacity)[:kept], torch.int8)
    reported = tensor(counts.cumsum() if expert_tokens_num_mode == 1 else counts, torch.int32)
    return (
        rows.view(expert_num, capacity, -1) if capacity else rows,
        tensor(dest, torch.int32),
        reported if expert_tokens_num_mode and not capacity else None,
        tensor(counts, torch.int32) if expert_tokens_before_capacity_flag and capacity else None,
        tensor(_scatter(scales, dest, size, capacity)[:kept]) if quant_mode else None,
    )


def init_routing_v2(
    x,
    expert_idx,
    *,
    scale=None,
    offset=None,
    active_num=-1,
    expert_capacity=-1,
    expert_num=-1,
    drop_pad_mode=0,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    quant_mode=-1,
    active_expert_range=(),
    row_idx_type=0,
    old_cann=False,
):
    values, ids = _slots(x, expert_idx, expert_num, (*FLOAT, torch.int8) if quant_mode == -1 else FLOAT)
    need(len(active_expert_range) == 2, "without active_expert_range, an earlier call's is used")
    start, end = active_expert_range
    need(0 <= start < end <= expert_num, "active_expert_range must lie within the experts")
    capacity = _capacity(drop_pad_mode, expert_capacity, len(x))
    need(not capacity or end - start == expert_num, "a capacity needs the full range")
    need(active_num in (-1, 0, len(ids)), "the mock keeps all rows")
    need(row_idx_type == 0 and expert_tokens_num_type in (0, 1), "the mock gives neither order nor pairs")
    need(quant_mode in (-1, 1) and offset is None, "the mock has no static mode")
    if old_cann:
        need(not capacity and active_num != 0, "older CANN has no capacity, and no active_num of 0")
        need(expert_tokens_num_flag and expert_tokens_num_type == 1, "older CANN always counts")
        need(scale is None or len(scale) == end - start, "older CANN needs smoothing for each expert")
    dest, counts = _place(ids, start, end, capacity)
    size = expert_num * capacity if capacity else len(ids)
    if quant_mode == 1:
        codes, scales = _dynamic(values, scale, end - start, ids - start)
        rows, scales = tensor(_scatter(codes, dest, size, capacity), torch.int8), _scatter(scales, dest, size, capacity)
    else:
        need(scale is None, "the mock carries no scale along")
        rows, scales = tensor(_scatter(values, dest, size, capacity), x.dtype), garbage(size)
    counts = counts if expert_tokens_num_type == 1 else counts.cumsum()
    return (
        rows.view(expert_num, capacity, -1) if capacity else rows,
        tensor(dest, torch.int32),
        tensor(counts if expert_tokens_num_flag else garbage(end - start, np.int64), torch.int64),
        tensor(scales),
    )


def _unpermute_inputs(permuted_tokens, sorted_indices, probs):
    """The rows, and one of zeros for the slots whose index lies past them: the kernels skip those."""
    weights = array("probs", probs, (*FP32, permuted_tokens.dtype), None, None)
    need(weights.shape[1] <= 512 and weights.size < 2**24 - 1, "too many slots")
    index = array("sorted_indices", sorted_indices, INT32, weights.size)
    rows = array("permuted_tokens", permuted_tokens, FLOAT, None, None)
    need(len(rows) <= len(index), "there must be no more rows than slots")
    kept = index[index < len(rows)]
    need(index.min() >= 0 and len(set(kept)) == len(kept), "sorted_indices must name each row at most once, from 0")
    index = np.minimum(index, len(rows)).reshape(weights.shape)
    return np.vstack([rows, np.zeros_like(rows[:1])]), index, weights[:, :, None]


def token_unpermute(permuted_tokens, sorted_indices, probs=None):
    rows, index, weights = _unpermute_inputs(permuted_tokens, sorted_indices, probs)
    return tensor((rows[index] * weights).sum(1), permuted_tokens.dtype)


def token_unpermute_grad(permuted_tokens, grad_unpermuted_tokens, sorted_indices, probs=None):
    rows, index, weights = _unpermute_inputs(permuted_tokens, sorted_indices, probs)
    grad = array("grad", grad_unpermuted_tokens, [permuted_tokens.dtype], len(index), rows.shape[1])[:, None]
    d_rows = garbage(rows.shape)
    d_rows[index] = grad * weights
    return tensor(d_rows[:-1], permuted_tokens.dtype), tensor((rows[index] * grad).sum(2), probs.dtype)


def finalize_routing(expanded_rows, skip1, skip2, bias, scales, src_to_dst_row, expert_ids, drop_pad_mode=0, *, chip):
    need(skip1 is None and skip2 is None and bias is None, "the mock has no skips or bias")
    weights = array("scales", scales, FLOAT if chip == "950" else [expanded_rows.dtype], None, None)
    (t, k), drops = weights.shape, drop_pad_mode in (1, 3)
    rows = array("expanded_permuted_rows", expanded_rows, FLOAT, *((None, None) if drops else (t * k,)), None)
    need(len(rows) >= k, "there must be at least k experts")
    rows, index = rows.reshape(-1, rows.shape[-1]), array("expanded_src_to_dst_row", src_to_dst_row, INT32, t * k)
    need(index.min() >= (-1 if drops else 0) and index.max() < len(rows), "an index is out of range")
    index = index.reshape(t, k) if drop_pad_mode in (2, 3) else index.reshape(k, t).T
    picked = np.where(index[:, :, None] >= 0, rows[index], 0)
    return tensor((picked * weights[:, :, None]).sum(1), expanded_rows.dtype)
