"""The formulas, stated once more in the plainest way. Nothing here imports mhc."""

import itertools
import math

import numpy as np
import torch


def sinkhorn(logits, iters=20, eps=1e-6):
    m = logits.softmax(-1) + eps
    m = m / (m.sum(-2, keepdim=True) + eps)
    for _ in range(iters - 1):
        m = m / (m.sum(-1, keepdim=True) + eps)
        m = m / (m.sum(-2, keepdim=True) + eps)
    return m


def parameters(n, dim, kind="mhc"):
    """A random, asymmetric weight, bias and scale."""
    rows = 2 * n + {"mhc": n * n, "hc": n * n, "identity": 0, "lite": math.factorial(min(n, 6))}[kind]
    scale = torch.tensor([0.9, -0.6, 1.3][: 2 if kind == "identity" else 3])
    return torch.randn(rows, n * dim) / math.sqrt(n * dim), torch.randn(rows), scale


def coefficients(x, weight, bias, scale, kind="mhc", iters=20, eps=1e-6, norm_eps=1e-6):
    n, v = x.shape[-2], x.flatten(-2)
    z = v @ weight.T / (v.square().mean(-1, keepdim=True) + norm_eps).sqrt()
    pre = scale[0] * z[..., :n] + bias[:n]
    post = scale[1] * z[..., n : 2 * n] + bias[n : 2 * n]
    res = scale[-1] * z[..., 2 * n :] + bias[2 * n :]
    if kind == "hc":
        return pre, post, res.unflatten(-1, (n, n))
    eye = torch.eye(n, dtype=x.dtype)
    if kind == "mhc":
        res = sinkhorn(res.unflatten(-1, (n, n)), iters, eps)
    elif kind == "lite":
        shares = res.softmax(-1)
        res = sum(shares[..., i, None, None] * eye[list(p)] for i, p in enumerate(itertools.permutations(range(n))))
    else:
        res = eye.expand(*x.shape[:-2], n, n)
    return pre.sigmoid() + eps, 2 * post.sigmoid(), res


def read(x, weight, bias, scale, **settings):
    pre, post, res = coefficients(x, weight, bias, scale, **settings)
    return (pre[..., None] * x).sum(-2), post, res


def write(x, y, post, res):
    return (res[..., None] * x[..., :, None, :]).sum(-3) + post[..., None] * y[..., None, :]


def swiglu(pre, limit=None):
    gate, up = pre.chunk(2, -1)
    if limit is not None:  # A value at the limit keeps its gradient. With `clamp`, that depends on torch's version.
        gate, up = torch.where(gate > limit, limit, gate), torch.where(up.abs() > limit, limit * up.sign(), up)
    return gate * gate.sigmoid() * up


def rounded(x, quant):
    """x as the experts see it, with a straight-through gradient. Codes are made in fp32."""
    if quant == "none":
        return x
    codes, scales = quantize(x.detach().float().numpy(), quant)
    return x + (torch.from_numpy(codes * scales[:, None]).to(x.dtype) - x).detach()


def experts(x, expert_idx, weights, gate_up, down, quant="none", limit=None):
    """Every expert on every token, then a masked sum."""
    outputs = torch.einsum("teh,edh->ted", swiglu(torch.einsum("td,ehd->teh", rounded(x, quant), gate_up), limit), down)
    chosen = expert_idx[..., None] == torch.arange(len(down))
    return torch.einsum("tk,tke,ted->td", weights, chosen.to(x.dtype), outputs)


def quantize(v, quant):
    """Codes, as fp32, and scales."""
    scales = np.abs(v).max(-1) / np.float32(127 if quant == "int8" else 448)
    ratio = v / np.where(scales == 0, np.float32(1), scales)[:, None]
    if quant == "int8":
        return np.rint(ratio), scales
    step = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(ratio), 2.0**-6))) - 3)  # e4m3 has three fraction bits.
    return (np.rint(ratio / step) * step).astype(np.float32), scales


def dispatch(x, expert_idx, num_experts, quant="none", scale=None, offset=None, expert_range=None, capacity=None):
    """rows (as fp32), scales, dest, order and counts, from NumPy arrays."""
    start, end = expert_range or (0, num_experts)
    ids, k = expert_idx.ravel(), expert_idx.shape[1]
    total = len(ids) if capacity is None else (end - start) * capacity
    dest, order, counts = np.full(len(ids), -1), np.full(total, -1), []
    rows = np.zeros((total, x.shape[1]), np.float32)
    for expert in range(start, end):
        slots = np.flatnonzero(ids == expert)[:capacity]
        first = sum(counts) if capacity is None else (expert - start) * capacity
        for row, slot in enumerate(slots, first):
            dest[slot], order[row], rows[row] = row, slot, x[slot // k]
            if quant == "int8-static":
                value = rows[row].astype(np.float16) * scale.astype(np.float16) + offset.astype(np.float16)
                rows[row] = np.clip(np.rint(value.astype(np.float32)), -128, 127)
            elif scale is not None:
                rows[row] *= scale[0 if len(scale) == 1 else expert - start]
        counts.append(len(slots))
    rows, scales = quantize(rows, quant) if quant in ("int8", "fp8") else (rows, None)
    return rows, scales, dest, order, np.array(counts)
